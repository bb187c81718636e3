"""The whole step that a TPU would run, on CPU devices with its kernels interpreted, against the plain one."""

import functools

import jax
import numpy as np
import pytest

from tests.support import models, newer
from tpu_tune.checkpoints.loading import load_weights
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import JobSettings
from tpu_tune.data.batching.batches import Batch
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.target import Target
from tpu_tune.train.jobs import make_job

TOKENS = 384  # Three of Splash's blocks, so that some are skipped.
QWEN = {name: value for name, value in models.LLAMA.items() if "bias" not in name}
CONFIGS = {
    "dense": models.LLAMA | {"intermediate_size": 4096},  # The narrowest that runs in pieces.
    "windowed": QWEN
    | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "experts": models.MIXTRAL,
    "dense and sparse": models.QWEN3_MOE,
}


def packed_batch():
    random = np.random.default_rng(0)
    lengths = [[384], [128, 256], [100, 29, 200], [5] * 60, [300], [], [129, 127, 100], [1, 383]]
    segments, positions = np.zeros((2, 8, TOKENS), np.int32)
    for row, examples in enumerate(lengths):
        segments[row, : sum(examples)] = [n for n, size in enumerate(examples, 1) for _ in range(size)]
        positions[row, : sum(examples)] = [place for size in examples for place in range(size)]
    tokens, targets = random.integers(4, models.VOCAB, (2, 8, TOKENS), np.int32)
    is_trained = (segments > 0) & (random.random(segments.shape) < 0.7)
    return Batch(tokens, np.where(is_trained, targets, -100), positions, segments)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def opened(name):
        write = newer.write_model if name in newer.CONFIGS else models.write_model
        return open_model(str(write(tmp_path_factory.mktemp(name), (CONFIGS | newer.CONFIGS)[name])))

    return functools.cache(opened)


def settings_for(**settings):
    usual = {"model": "m", "seq_len": TOKENS, "batch_size": 8, "dtype": "float32", "max_grad_norm": 0}
    return parse(JobSettings, usual | settings)


def one_step(job, stored):
    """The loss, the gradients, and the program's text. No adapter starts at zero, which would hide half."""
    weights, random = (
        load_weights(stored, job.model_config, job.trained, order=job.execution.stack_order),
        np.random.default_rng(1),
    )
    for path in sorted(path for path in weights if "lora" in path):
        values = random.normal(0, 0.05, weights[path].shape).astype("f")[
            job.execution.stack_order(len(weights[path]))
        ]
        weights[path] = jax.device_put(values, weights[path].sharding)
    frozen = load_weights(stored, job.model_config, job.frozen, order=job.execution.stack_order)
    for path, like in job.slots.items():
        frozen[path] = jax.device_put(np.indices(like.shape, "int32")[1], like.sharding)
    step = job.compile()
    state, metrics = step.run(job.initial_state(weights), frozen, job.put(packed_batch()), np.float32(0))
    gradients = {path: np.asarray(moment) / 0.1 for path, moment in state.mu.items()}  # Adam's β1 is 0.9.
    return float(metrics["loss"]), gradients, step.program.as_text()


@pytest.fixture(scope="module")
def plain(model):
    @functools.cache
    def plain(name, **settings):
        given = settings_for(mesh="batch=1", microbatch_size=8, recompute="ffw", **settings)
        chosen = ranked(given, model(name).model_config, parse_slice("v5e-1"))[0].settings
        return one_step(make_job(chosen, model(name).model_config, jax.devices()[:1]), model(name))

    return plain


FULL = {"method": "full"}
LONG = functools.partial(pytest.param, marks=pytest.mark.long)
NEWER = [name for name, config in newer.CONFIGS.items() if "text_config" not in config]


@pytest.mark.parametrize(
    ("name", "tuning", "where"),
    [
        ("dense", {"quantize": "int4"}, {"mesh": "fsdp=8"}),
        ("experts", FULL, {"mesh": "expert=8", "exchange": "all_to_all", "exchange_chunks": 1}),
        ("windowed", FULL, {"mesh": "fsdp=2,seq=2,model=2"}),
        ("windowed", FULL, {"mesh": "batch=2,stage=2,model=2", "virtual_stages": 1}),
        ("gpt-oss-moe", FULL, {"mesh": "expert=4,model=2", "exchange": "gather"}),
        ("experts", {"lora_targets": "query"}, {"mesh": "expert=8", "exchange_chunks": 2}),
        LONG("dense", {}, {"mesh": "fsdp=8"}),
        LONG("experts", FULL, {"mesh": "expert=8", "exchange": "gather"}),
        LONG("experts", FULL, {"mesh": "expert=8", "exchange": "two_level", "slices": 2}),
        LONG("dense and sparse", {}, {"mesh": "batch=2,expert=4", "exchange_chunks": 1}),
        LONG("gpt-oss-moe", FULL, {"mesh": "expert=8", "exchange": "all_to_all", "exchange_chunks": 2}),
        LONG("gemma4-moe", FULL, {"mesh": "expert=4,stage=2", "virtual_stages": 1}),
        *(LONG(name, tuning, {"mesh": newer.mesh_of_8(name)}) for name in NEWER for tuning in ({}, FULL)),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(map(str, value.values())),
)
@pytest.mark.slow
def test_the_gradients_are_the_plain_paths(request, model, plain, name, tuning, where):
    if name == "dense":
        request.getfixturevalue("optimized")
    slices, where = where.get("slices", 1), {key: value for key, value in where.items() if key != "slices"}
    tpu, stored = parse_slice(f"v5e-{8 // slices}", slices), model(name)
    chosen = ranked(settings_for(**tuning, **where), stored.model_config, tpu)[0].settings
    job = make_job(chosen, stored.model_config, jax.devices(), Target.of_slice(tpu, simulated=True))
    loss, gradients, program = one_step(job, stored)
    plain_loss, expected, plain_program = plain(name, **tuning)

    for kernel in ("splash_mha", *["gmm"] * bool(stored.model_config.experts)):
        assert (kernel in program, kernel in plain_program) == (True, False)
    if name == "dense":
        assert ",2048]" in program, "the feed-forward is not in pieces"
    print(f"largest difference: {max(np.abs(gradients[p] - g).max() for p, g in expected.items()):.1e}")
    assert loss == pytest.approx(plain_loss, abs=1e-5)
    for path, gradient in expected.items():
        # A change in its weights' last bit moves the random Qwen3.5's gradients by up to a thousandth.
        allowed = 5e-4 * np.abs(gradient).max() if name.startswith("qwen3.5") else 1e-5
        np.testing.assert_allclose(
            gradients[path], gradient, atol=allowed, rtol=0, equal_nan=False, err_msg=path
        )
    assert np.median([np.abs(gradient).max() for gradient in expected.values()]) > 1e-3
