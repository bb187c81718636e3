"""What is particular to models with recurrent layers. test_newer.py has what they share with the others."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import tpu_tune
from benchmarks.cases import case
from tests.families.test_newer import TOKENS, logits_of, random_model
from tests.support import models, newer, runs
from tests.support.cases import long, slow
from tests.support.lowered import work_of
from tpu_tune import UserError
from tpu_tune.checkpoints.exporters import hf_export
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.families import known_config, recognize
from tpu_tune.generation.cache import CacheSize, Setup, cache_shapes
from tpu_tune.model.weight_table import quantized_paths, weights
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.train.jobs import job_without_devices

HYBRIDS = ["qwen3.5", "granite4-mamba"]
V5E_8 = parse_slice("v5e-8")


@pytest.mark.parametrize(
    "name", [slow("qwen3.5"), long("granite4-mamba"), long("qwen3.5-moe"), long("granite4-mamba-moe")]
)
def test_a_packed_row_has_the_gradients_of_its_examples_alone(name):
    config, execution, params = random_model(name)
    random, slots = np.random.default_rng(0), np.arange(140)

    @jax.jit
    @jax.value_and_grad
    def scored(params, tokens, segments):
        positions = slots - jnp.argmax(segments[:, None] == segments, axis=1)
        logits = logits_of(config, execution, params, tokens[None], positions[None], segments[None])[0]
        return jnp.sum(jax.nn.log_softmax(logits)[slots, tokens] * (segments > 0)) / len(slots)

    for _ in range(6):
        tokens = random.integers(4, 300, 140)
        segments = 1 + np.cumsum(np.isin(slots, random.integers(1, 140, 3)))
        alone = [
            scored(
                params,
                np.roll(tokens, -np.argmax(segments == n)),
                (slots < np.sum(segments == n)).astype(int),
            )
            for n in np.unique(segments)
        ]
        expected = jax.tree.map(lambda *parts: sum(parts), *alone)
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=5e-5, rtol=1e-4),
            scored(params, tokens, segments),
            expected,
        )


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_recurrent_cache_does_not_grow_with_the_text(name):
    config, execution, _ = random_model(name)
    short, longer = (cache_shapes(Setup(config, execution, CacheSize(1, n))).arrays[0] for n in (8, 4096))
    assert short == longer
    assert short["state"].dtype == "float32"


@pytest.mark.parametrize("name", HYBRIDS)
def test_decay_rates_and_biases_get_no_weight_decay(name):
    table = weights(recognize(newer.CONFIGS[name], name)[1]).values()
    decaying = {weight.name for weight in table if weight.name.startswith("recurrent/") and weight.decays}
    assert decaying == {
        weight.name for weight in table if "recurrent/" in weight.name and "kernel" in weight.name
    }


def test_decay_rates_stay_float32_on_devices_and_in_exports(tmp_path):
    config, name = newer.CONFIGS["qwen3.5"], "model.layers.0.linear_attn.A_log"
    model = tpu_tune.load(newer.write_model(tmp_path / "base", config), dtype="bfloat16", simulate=1)
    assert runs.weights(model)["decoder_block/recurrent/log_rates"].dtype == "float32"
    out = tpu_tune.export(model, tmp_path / "hf", dtype="float16")
    exported = safetensors.numpy.load_file(out / "model.safetensors")
    np.testing.assert_array_equal(exported[name], newer.random_tensors(config)[name])


def test_qlora_leaves_the_inputs_of_the_decay_and_the_strength_alone():
    model = dataclasses.replace(known_config("Qwen/Qwen3.5-9B"), quantize="int4")
    quantized = {weights(model)[path].short_name for path in quantized_paths(model) if "recurrent" in path}
    assert quantized == {"recurrent_input", "recurrent_gate", "recurrent_output"}


def test_an_end_token_that_only_the_text_config_has_stops_generation_and_reaches_the_export(tmp_path):
    """As published: there is no generation config, and the tokenizer ends texts with another token."""
    config = newer.CONFIGS["qwen3.5-vision"]
    config = config | {"text_config": config["text_config"] | {"eos_token_id": models.TURN_END}}
    stored = open_model(str(models.write_tokenizer(newer.write_model(tmp_path / "base", config), None)))
    assert set(stored.tokenizer().stop_ids) == {models.END, models.TURN_END}

    after_texts = dataclasses.replace(stored, prompting=Prompting(chat=False), run_settings=object())
    for model, expected in ((stored, models.TURN_END), (after_texts, [models.TURN_END, models.END])):
        hf_export.write_tokenizer_of(tmp_path, model)
        assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == expected


def test_files_with_the_other_names_of_transformers_give_the_same_weights(tmp_path):
    """A tensor for each expert, and the language model where it is beside a vision tower."""
    config = newer.CONFIGS["qwen3.5-moe"]
    other = {"mtp.fc.weight": np.ones((2, 2), "f")}
    for name, tensor in newer.random_tensors(config).items():
        name = name.replace("model.", "model.language_model.")
        module, _, leaf = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(leaf)
        if not parts:
            other[name] = tensor
        for part, stack in zip(parts, np.split(tensor, len(parts), axis=1), strict=True) if parts else ():
            other |= {f"{module}.{n}.{part}.weight": matrix.copy() for n, matrix in enumerate(stack)}
    folders = (
        newer.write_model(tmp_path / "usual", config),
        newer.write_model(tmp_path / "other", config, other),
    )
    usual, loaded = (tpu_tune.load(folder, simulate=1) for folder in folders)
    np.testing.assert_equal(*(jax.device_get(runs.weights(model)) for model in (usual, loaded)))
    exported = safetensors.numpy.load_file(tpu_tune.export(loaded, tmp_path / "hf") / "model.safetensors")
    assert exported.keys() == {*newer.random_tensors(config), "mtp.fc.weight"}


def test_seq_is_refused_with_its_reason_and_left_out_of_the_search():
    model = known_config("Qwen/Qwen3.5-9B")
    meshes = [each.workload.mesh for each in ranked(case("m", "v5e-8", 4096, 2), model, V5E_8)]
    assert {mesh["seq"] for mesh in meshes} == {1}
    assert {mesh["model"] for mesh in meshes} == {4, 8}
    with pytest.raises(UserError, match="one after another, so the mesh axis seq cannot"):
        ranked(case("m", "v5e-8", 4096, 8, "fsdp=4,seq=2"), model, V5E_8)


@pytest.mark.slow
@pytest.mark.long
def test_a_model_with_no_attention_at_all(tmp_path, id_rows):
    base = newer.write_model(
        tmp_path / "base", newer.CONFIGS["granite4-mamba"] | {"layer_types": ["mamba"] * 4}
    )
    run = runs.train(base, id_rows, tmp_path / "run", steps=4)
    assert runs.losses(run)[-1] < runs.losses(run)[0]
    out = run.export(tmp_path / "hf", dtype="float32")
    np.testing.assert_allclose(tpu_tune.load(out, simulate=1)(TOKENS), run.model(TOKENS), atol=1e-4)
    with pytest.raises(UserError, match="KerasHub cannot hold"):
        run.export(tmp_path / "preset", format="keras-hub")
    with pytest.raises(UserError, match="it has none"):
        runs.train(base, id_rows, tmp_path / "mtp", mtp_weight=0.3)


GRANITE_H = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100_352,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
}
GRANITE_H |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
GRANITE_H |= {"intermediate_size": 8192, "shared_intermediate_size": 8192, "num_local_experts": 0}
GRANITE_H |= {
    "mamba_n_heads": 64,
    "mamba_d_state": 128,
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
}


@pytest.mark.parametrize(
    "model",
    [
        slow(known_config("Qwen/Qwen3.5-9B"), id="qwen3.5-9b"),
        long(known_config("Qwen/Qwen3.5-35B-A3B"), id="qwen3.5-35b-a3b"),
        long(recognize(GRANITE_H, "granite")[1], id="granite-4.0-h-micro"),
    ],
)
def test_it_fits_v5e_8_at_4096_and_lowers_with_no_loop_over_tokens(model):
    best = ranked(case("m", "v5e-8", 4096, 8), model, V5E_8)[0]
    assert best.is_safe
    job = job_without_devices(best.settings, model, V5E_8)
    lowered = job.lower()
    work = work_of(lowered, job.execution.mesh.shape)
    print(f"{best.flags}: {best.memory.peak / 2**30:.1f} GiB; loops of {sorted(set(work.loops))} trips")
    assert (
        work.kernels["splash_mha_dkv_segmented_no_residuals"]
        >= len(model.attentions) // job.execution.mesh.shape["stage"]
    )
    assert max(work.loops) < 64  # A chunk has that many tokens.
    assert "triangular_solve" not in lowered.as_text()  # The compiler would make a loop over rows of it.


def test_gradient_checkpointing_can_spare_the_recurrence_a_third_pass():
    """With its states and outputs saved, the loop over chunks runs forward twice, and backward."""
    whole = known_config("Qwen/Qwen3.5-0.8B")
    model = dataclasses.replace(whole, layers=whole.layers[:1])

    def loops_over_chunks(recompute):
        settings = ranked(case("m", "v5e-1", 384, 1, "batch=1", 1, recompute), model, parse_slice("v5e-1"))[
            0
        ].settings
        job = job_without_devices(settings, model, parse_slice("v5e-1"))
        return work_of(job.lower(), job.execution.mesh.shape).loops.count(6)

    assert (loops_over_chunks("matmuls"), loops_over_chunks("full")) == (3, 4)
