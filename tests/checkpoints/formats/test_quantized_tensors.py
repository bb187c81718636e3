"""Checkpoints in FP8 and MXFP4, against the same values written out by hand."""

import json
import tracemalloc

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tpu_tune
from tests.support import newer, quantized, runs
from tests.support.cases import long
from tpu_tune import UserError
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.families import recognize
from tpu_tune.model.weight_table import weights

FORMS = {
    "mxfp4": ("gpt-oss-moe", quantized.as_mxfp4, {"quant_method": "mxfp4"}),
    "fp8-blocks": (
        "deepseek-moe",
        quantized.in_blocks((16, 32)),
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
    ),
    "fp8-fused": (
        "phi4-longrope",
        quantized.in_blocks((16, 32)),
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
    ),
    "fp8-one-scale": (
        "ministral3",
        quantized.in_blocks(None),
        {"quant_method": "fp8", "weight_block_size": None},
    ),
}


def write_both(root, form, **changed):
    """The quantized model, and the one that it stands for."""
    name, quantize, fields = FORMS[form]
    config = newer.CONFIGS[name] | changed
    stored, plain = quantize(newer.random_tensors(config))
    return (
        newer.write_model(root / "stored", config | {"quantization_config": fields}, stored),
        newer.write_model(root / "plain", config, plain),
    )


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}], ids=["plain", "qlora"])
@pytest.mark.parametrize("form", FORMS)
def test_every_shard_gets_the_dequantized_values(tmp_path, form, settings):
    where = {"mesh": newer.mesh_of_8(FORMS[form][0]), "simulate": 8, **settings}
    ours, expected = (runs.weights(tpu_tune.load(folder, **where)) for folder in write_both(tmp_path, form))
    for path, array in expected.items():
        np.testing.assert_array_equal(ours[path], array, err_msg=path)


@pytest.mark.parametrize("form", ["mxfp4", "fp8-blocks"])
def test_the_export_is_dequantized_and_says_so(tmp_path, form):
    stored, plain = write_both(tmp_path, form)
    out = tpu_tune.export(tpu_tune.load(stored, simulate=1), tmp_path / "hf")
    ours, expected = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in (out, plain))
    np.testing.assert_equal(ours, expected)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    card = " ".join((out / "README.md").read_text().split())
    assert f"stored in {form.partition('-')[0]}. This export holds it dequantized, in float32." in card


@pytest.mark.parametrize("settings", [long({}), long({"use_dora": True})], ids=["lora", "dora"])
@pytest.mark.parametrize("form", FORMS)
def test_a_run_and_its_merged_export_are_those_of_the_dequantized_model(tmp_path, id_rows, form, settings):
    results = []
    for folder in write_both(tmp_path, form):
        run = runs.train(folder, id_rows, f"{folder}-run", steps=2, **settings)
        out = tpu_tune.export(f"{folder}-run", f"{folder}-hf")
        results.append((runs.losses(run), safetensors.numpy.load_file(out / "model.safetensors")))
    np.testing.assert_equal(*results)


def test_a_slice_of_weights_that_share_a_tensor_head_by_head():
    config = {
        "model_type": "gpt_bigcode",
        "vocab_size": 9,
        "n_embd": 12,
        "n_head": 3,
        "n_layer": 1,
        "multi_query": False,
    }
    family, model, _ = recognize(config, "model")
    stored = next(each for each in family.storage(model) if each.pattern.endswith("c_attn.weight"))
    tensor, index = np.arange(36 * 12).reshape(36, 12), np.s_[1:3, 2:7, 1:2]
    for weight in stored.parts:
        np.testing.assert_array_equal(
            stored.slice_of_part(tensor.__getitem__, weight, index), stored.part(tensor, weight)[index]
        )


def test_a_shard_dequantizes_little_more_than_itself(tmp_path):
    stored, _ = write_both(tmp_path, "mxfp4", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    source = open_model(str(stored)).source
    down = weights(source.model_config)["decoder_block/experts/ffw_linear/kernel"]
    assert source.tensors
    tracemalloc.start()
    (layer,) = source.read(down)
    shard = layer[2:3, 0:64, 0:256]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (shard.shape, shard.dtype) == ((1, 64, 256), jnp.bfloat16)
    assert peak < 8 * 256 * 256 * 2 / 2  # Half of that layer's tensor.


DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"weight_block_size": [128, 128]}, {}, "not the fp8 that its config.json describes"),
        ({"weight_block_size": 128}, {}, "weight_block_size = 128: it must be two whole numbers"),
        ({"quant_method": "awq"}, {}, "reads only fp8 and mxfp4"),
        ({}, {f"{DOWN}_scale_inv": None}, "holds F8_E4M3 weights"),
        ({}, {DOWN: np.zeros((48, 80), ml_dtypes.bfloat16)}, "has BF16 values"),
    ],
)
def test_files_that_are_not_what_the_config_says_are_refused(tmp_path, fields, tensors, message):
    name, quantize, usual = FORMS["fp8-blocks"]
    stored = quantize(newer.random_tensors(newer.CONFIGS[name]))[0] | tensors
    config = newer.CONFIGS[name] | {"quantization_config": usual | fields}
    newer.write_model(tmp_path, config, {key: value for key, value in stored.items() if value is not None})
    with pytest.raises(UserError, match=message):
        tpu_tune.load(tmp_path, simulate=1)
