import json

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tpu_tune
from tests.support import models, reference, runs
from tpu_tune import UserError
from tpu_tune.weights import tensor_files

IDS = np.arange(4, 24)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, llama, id_rows):
    return {
        m: runs.train(llama, id_rows, tmp_path_factory.mktemp(m), method=m, steps=3) for m in ("lora", "full")
    }


@pytest.mark.parametrize("method", ["lora", "full"])
def test_hf_gives_the_tuned_logits(tuned, llama, tmp_path, method):
    config, tensors = reference.read_model(tuned[method].export(tmp_path / "out"))
    base = reference.read_model(llama)
    assert tensors.keys() == base[1].keys()
    logits = tuned[method].model(IDS[None])[0]
    np.testing.assert_allclose(logits, reference.logits(config, tensors, IDS), atol=1e-4)
    assert np.abs(logits - reference.logits(*base, IDS)).max() > 0.1
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()


def test_peft_adapters_give_the_tuned_logits(tuned, llama, tmp_path):
    out = tuned["lora"].export(tmp_path / "out", format="peft")
    settings = json.loads((out / "adapter_config.json").read_text())
    adapters = safetensors.numpy.load_file(out / "adapter_model.safetensors")
    config, tensors = reference.read_model(llama)
    for name in [n.removesuffix(".weight") for n in tensors if n.endswith("proj.weight")]:
        a, b = (adapters.pop(f"base_model.model.{name}.lora_{x}.weight") for x in "AB")
        tensors[f"{name}.weight"] += settings["lora_alpha"] / settings["r"] * b @ a
    assert not adapters
    np.testing.assert_allclose(
        tuned["lora"].model(IDS[None])[0], reference.logits(config, tensors, IDS), atol=1e-4
    )


@pytest.mark.slow
def test_a_base_model_keeps_its_dtype_and_gains_the_template_it_was_trained_with(tmp_path):
    tensors = {name: t.astype(ml_dtypes.bfloat16) for name, t in models.random_tensors(models.LLAMA).items()}
    base = models.write_model(tmp_path / "base", models.LLAMA | {"torch_dtype": "bfloat16"}, None, tensors)
    data = models.write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "response": "b"}])
    run = runs.train(base, data, tmp_path / "run", steps=1)
    for asked, expected in ((None, "bfloat16"), ("float32", "float32")):
        config, tensors = reference.read_model(run.export(tmp_path / expected, dtype=asked))
        assert {config["torch_dtype"], *(tensor.dtype.name for tensor in tensors.values())} == {expected}
    exported = tpu_tune.load(tmp_path / "float32", simulate=1)
    assert exported.generate("a", max_new_tokens=6) == run.generate("a", max_new_tokens=6, chat=True)


@pytest.mark.slow
def test_saving_and_exporting_put_no_whole_variable_on_a_device(llama, id_rows, tmp_path):
    run = runs.train(llama, id_rows, tmp_path / "run", method="full", steps=1, mesh="fsdp=8", simulate=8)
    (stored,) = (run.path / "checkpoints/1/state/array_metadatas").iterdir()
    written = {
        e["array_metadata"]["param_name"]: e["array_metadata"]["write_shape"]
        for e in json.loads(stored.read_text())["array_metadatas"]
    }
    assert (
        written["weights.token_embedding/embeddings"] == written["mu.token_embedding/embeddings"] == [301, 6]
    )
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        run.export(tmp_path / "out")


def test_an_export_appears_whole_or_not_at_all(tuned, tmp_path, monkeypatch):
    def full_disk(path, tensors):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(tensor_files, "write_file", full_disk)
    with pytest.raises(UserError, match="No space left"):
        tuned["lora"].export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_refusals(tuned, llama, tmp_path):
    with pytest.raises(UserError, match="Use --format hf"):
        tuned["full"].export(tmp_path / "out", format="peft")
    with pytest.raises(UserError, match="not an empty folder"):
        tuned["lora"].export(llama)
    with pytest.raises(UserError, match=r"no checkpoint of step 2\. It has: 3"):
        tuned["lora"].export(tmp_path / "out", checkpoint=2)
    with pytest.raises(UserError, match="not a run's folder"):
        tpu_tune.export(llama, tmp_path / "out")
