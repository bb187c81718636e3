import jax
import numpy as np
import pytest

import tpu_tune
from tests.support import models, reference, runs
from tpu_tune.config.settings import SamplingSettings
from tpu_tune.generation import decoding

PROMPTS = [[5, 9, 200], list(range(10, 50)), [7] * 12]


def complete(model, prompts, stop_ids=(-1,), **sampling):
    settings = SamplingSettings(max_new_tokens=12, **sampling)
    return decoding.complete(
        model._model_config, model._execution, runs.weights(model), prompts, stop_ids, settings
    )


@pytest.mark.parametrize(
    ("config", "mesh"),
    [(models.LLAMA, "batch=2,fsdp=2,model=2"), (models.MISTRAL, "model=8")],
    ids=["whole", "past a sliding window"],
)
def test_cached_equals_uncached(tmp_path, config, mesh):
    model = tpu_tune.load(models.write_model(tmp_path, config), mesh=mesh)
    expected = [reference.greedy(*reference.read_model(tmp_path), prompt, 12) for prompt in PROMPTS]
    assert complete(model, PROMPTS) == expected
    stop = expected[0][4]
    assert complete(model, PROMPTS, [stop]) == [
        new[: new.index(stop)] if stop in new else new for new in expected
    ]


@pytest.mark.parametrize("mesh", ["fsdp=8", "model=8"])
def test_even_one_prompts_cache_is_sharded(llama, mesh):
    model = tpu_tune.load(llama, mesh=mesh)
    (cache,) = jax.jit(lambda: decoding.empty_cache(model._model_config, model._execution, 1, 512))()
    keys = cache["keys"]
    assert keys.addressable_shards[0].data.size == keys.size // 8


def test_new_prompts_weights_and_settings_do_not_recompile(tmp_path, caplog):
    llama = models.write_model(tmp_path, models.LLAMA | {"max_position_embeddings": 1024})
    model = tpu_tune.load(llama, simulate=1)
    first = model.generate("a", max_new_tokens=8)
    again = tpu_tune.load(llama, simulate=1)
    again.weights[0].assign(np.asarray(again.weights[0].value)[::-1])
    with jax.log_compiles():
        model.generate("a much longer prompt " * 9, max_new_tokens=20, temperature=0.7, top_p=0.9, seed=3)
        assert again.generate("a", max_new_tokens=8) != first
        assert "Compiling" not in caplog.text
        model.generate("a prompt that needs a larger cache " * 20, max_new_tokens=1)
        assert "Compiling" in caplog.text


def test_sampling_follows_the_seed(llama):
    model = tpu_tune.load(llama, simulate=1)
    one, same, other = (complete(model, PROMPTS[:1], temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert one == same != other


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (0.0, 1.0, [0, 1, 0, 0]),
        (1.0, 1.0, [0.15, 0.5, 0.05, 0.3]),
        (1.0, 0.7, [0, 0.5 / 0.8, 0, 0.3 / 0.8]),
        (0.5, 1.0, np.array([0.0225, 0.25, 0.0025, 0.09]) / 0.365),
    ],
)
def test_sampling_frequencies(temperature, top_p, expected):
    logits = np.tile(np.log([0.15, 0.5, 0.05, 0.3]), (8000, 1))
    tokens = jax.jit(decoding.sample)(logits, jax.random.split(jax.random.key(0), 8000), temperature, top_p)
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 8000, expected, atol=0.02)
