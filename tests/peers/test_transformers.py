"""Training, the other tests' reference and the real SmolLM2, against transformers."""

import json

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import tpu_tune
from tests.peers import saved
from tests.peers.saved import IDS, assert_close, loaded
from tests.support import models, presets, reference, runs
from tests.support.data import encode_chat
from tests.support.processes import SMOLLM
from tpu_tune.checkpoints.opening import open_model


@pytest.mark.parametrize("case", ["granite-code-3b", "gemma2"])
def test_full_tuning_follows_torchs_adamw(tmp_path, case):
    base = saved.save(tmp_path / "base", case)
    data = models.write_rows(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in IDS.tolist()])
    settings = {"method": "full", "steps": 6, "seq_len": 128, "schedule": "constant", "weight_decay": 0.3}
    ours = runs.losses(runs.train(base, data, tmp_path / "run", learning_rate=1e-3, **settings))
    model, theirs = loaded(base), []
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": d}
        for n, d in ((2, 0.3), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    for _ in range(6):
        loss = model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(loss.item())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    "config", [models.LLAMA, models.GEMMA, models.MISTRAL], ids=lambda c: c["model_type"]
)
def test_the_numpy_reference_of_the_other_tests(tmp_path, config):
    stored = reference.read_model(models.write_model(tmp_path, config))
    assert_close(np.stack([reference.logits(*stored, ids) for ids in IDS]), saved.logits(loaded(tmp_path)))


@pytest.mark.parametrize(("method", "rate"), [("lora", 1e-4), ("full", 2e-5)])
def test_default_exports_of_a_bfloat16_model_keep_the_gain(tmp_path, method, rate):
    """The model is wide, since the noise of the rounding averages out over the weights."""
    wide = models.LLAMA | {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 32}
    wide |= {"attention_bias": False, "mlp_bias": False, "dtype": "bfloat16"}
    tensors = {name: t.astype("bfloat16") for name, t in models.random_tensors(wide).items()}
    base, ids = models.write_model(tmp_path / "base", wide, tensors=tensors), IDS[:, :32]
    data = models.write_rows(tmp_path / "ids.jsonl", [{"input_ids": row} for row in ids.tolist()])
    run = runs.train(base, data, tmp_path / "run", method=method, steps=2, batch_size=2, learning_rate=rate)

    def loss(logits):
        targets = torch.tensor(ids[:, 1:])
        return torch.nn.functional.cross_entropy(torch.tensor(np.array(logits))[:, :-1].mT, targets).item()

    before = loss(saved.logits(loaded(base), ids))
    gain = before - loss(run.model(ids))
    hf, preset = (run.export(tmp_path / kind, format=kind) for kind in ("hf", "keras-hub"))
    assert transformers.AutoModelForCausalLM.from_pretrained(hf).dtype == torch.bfloat16
    backbone = presets.keras_hub.models.Backbone.from_preset(str(preset), dtype="float32")
    for logits in (saved.logits(loaded(hf), ids), presets.logits(backbone, ids)):
        assert (before - loss(logits)) / gain == pytest.approx(1, abs=0.05)
    nearest = loaded(run.export(tmp_path / "wide", dtype="float32")).bfloat16().float()
    assert (before - loss(saved.logits(nearest, ids))) / gain < 0.7


@pytest.mark.parametrize("case", ["llama3", "gemma3-vision", "bigcode"])
@pytest.mark.parametrize("stored", ["a head of its own", "the head alone"])
def test_a_tied_config_over_files_with_a_head(tmp_path, case, stored):
    base = saved.save(tmp_path / "base", case)
    tensors = reference.read_model(base)[1]
    (name,) = (name for name in tensors if name.endswith(("embed_tokens.weight", "wte.weight")))
    head = "language_model.lm_head.weight" if case == "gemma3-vision" else "lm_head.weight"
    tensors[head] = tensors.pop(name) if stored == "the head alone" else tensors[name][::-1].copy()
    for file in base.glob("model*"):
        file.unlink()
    safetensors.numpy.save_file(tensors, base / "model.safetensors", metadata={"format": "pt"})
    assert_close(tpu_tune.load(base, simulate=1)(IDS), saved.logits(loaded(base)))


def test_smollm2_before_and_after_training(optimized, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    chat = [{"role": "user", "content": "What is 12 times 7?"}, {"role": "assistant", "content": "It is 84."}]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    our_ids, labels = encode_chat(open_model(SMOLLM).tokenizer(), chat)
    assert our_ids == ids
    assert tokenizer.decode([label for label in labels if label != -100]) == "It is 84.<|im_end|>"
    rows = np.array([ids])
    assert_close(tpu_tune.load(SMOLLM, simulate=2)(rows), saved.logits(loaded(SMOLLM), rows), 1e-3)

    data = models.write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    run = runs.train(SMOLLM, data, tmp_path / "run", steps=2, seq_len=64, batch_size=1, learning_rate=1e-3)
    merged = loaded(run.export(tmp_path / "hf", dtype="float32"))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        run.export(tmp_path / "peft", format="peft"), dtype=torch.float32
    )
    for model in (merged, adapted):
        assert_close(run.model(rows), saved.logits(model, rows), 1e-3)
    preset = presets.keras_hub.models.CausalLM.from_preset(
        str(run.export(tmp_path / "preset", format="keras-hub", dtype="float32"))
    )
    assert_close(run.model(rows), presets.logits(preset.backbone, rows), 1e-3)
    assert preset.preprocessor.tokenizer(tokenizer.decode(ids)).tolist() == ids
    assert encode_chat(open_model(str(tmp_path / "preset")).tokenizer(), chat)[0] == ids
    assert (
        json.loads((tmp_path / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == SMOLLM
    )
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").apply_chat_template(chat)["input_ids"]
        == ids
    )
