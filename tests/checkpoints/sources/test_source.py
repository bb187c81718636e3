import json

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest

import tpu_tune
from tests.support import models, reference, runs
from tpu_tune import UserError
from tpu_tune.checkpoints import loading
from tpu_tune.checkpoints.formats import safetensors_files


def test_several_bfloat16_files_load(tmp_path):
    tensors = {name: t.astype(ml_dtypes.bfloat16) for name, t in models.random_tensors(models.LLAMA).items()}
    safetensors_files.write_model(
        models.write_config(tmp_path, models.LLAMA), tensors.items(), file_bytes=40_000
    )
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    logits = tpu_tune.load(tmp_path, simulate=1)(np.arange(20)[None])
    np.testing.assert_allclose(logits[0], reference.logits(models.LLAMA, tensors, np.arange(20)), atol=1e-4)


def test_a_large_shard_arrives_a_few_layers_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_PIECE_BYTES", 2 * 48 * 32 * 4)
    config = models.LLAMA | {"num_hidden_layers": 3}
    logits = tpu_tune.load(models.write_model(tmp_path, config), mesh="batch=2,model=2", simulate=4)(
        np.arange(20)[None]
    )
    np.testing.assert_allclose(
        logits[0], reference.logits(*reference.read_model(tmp_path), np.arange(20)), atol=1e-4
    )


def test_no_device_is_sent_more_than_its_shard(llama, monkeypatch):
    sent, device_put = [], jax.device_put

    def spy(array, *arguments, **keywords):
        if isinstance(array, np.ndarray):
            sent.append(array.nbytes)
        return device_put(array, *arguments, **keywords)

    monkeypatch.setattr(jax, "device_put", spy)
    arrays = runs.weights(tpu_tune.load(llama, mesh="fsdp=2,model=4")).values()
    assert sorted(sent) == sorted(shard.data.nbytes for array in arrays for shard in array.addressable_shards)
    assert max(sent) == max(array.nbytes for array in arrays) // 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (
            lambda t: t.update({"model.norm.weight": np.ones(5, "f")}),
            r"model.safetensors: model.norm.weight has shape \(5,\)",
        ),
        (lambda t: t.update({"model.extra.weight": np.ones(5, "f")}), "holds model.extra.weight"),
        (lambda t: t.update({"lm_head.weight": np.ones((5, 72), "f")}), r"lm_head.weight has shape \(5, 72"),
        (lambda t: t.update({"model.norm.weight": np.ones(72, np.int8)}), "holds I8 weights"),
    ],
)
def test_tensors_that_do_not_match_the_config(tmp_path, change, message):
    tensors = models.random_tensors(models.GEMMA)
    change(tensors)
    with pytest.raises(UserError, match=message):
        tpu_tune.load(models.write_model(tmp_path, models.GEMMA, tensors=tensors))


def test_missing_and_damaged_files(tmp_path):
    file = models.write_model(tmp_path, models.LLAMA) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        tpu_tune.load(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="never opens pickles"):
        tpu_tune.load(tmp_path)
    for name, message in (
        ("a.safetensors", "a.safetensors is missing"),
        ("../a.safetensors", "its own folder"),
    ):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": name}}))
        with pytest.raises(UserError, match=message):
            tpu_tune.load(tmp_path)


def test_an_unreachable_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="'nobody/nothing' is not a folder here or in the download cache"):
        tpu_tune.load("nobody/nothing")
