"""Saved modules and added tokens give PEFT's logits, from PEFT to us and back."""

import numpy as np
import peft
import pytest
import torch
import transformers

import tpu_tune
from tests.peers import saved
from tests.peers.saved import IDS, assert_close
from tests.support import models, presets, runs
from tpu_tune import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZE = presets.VOCAB + 1
BOTH = ["embed_tokens", "lm_head"]
TIED, UNTIED = "llama3", "qwen2"


def long(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.long])


def new_tokens(folder, vocab):
    """So many that the last has the id `vocab - 1`."""
    return [f"<new{n}>" for n in range(len(transformers.AutoTokenizer.from_pretrained(folder)), vocab)]


def with_last_ids(vocab):
    return np.concatenate([IDS, np.tile(np.arange(vocab - 3, vocab), (2, 1)), IDS[:, :4]], axis=1)


def from_peft(folder):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return model.eval()


def adapter(folder, case, vocab, save_tables="auto", **settings):
    base = saved.loaded(saved.save(folder / "base", case))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    if vocab != SIZE:
        tokenizer.add_tokens(new_tokens(folder / "base", vocab))
        base.resize_token_embeddings(vocab, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter", save_embedding_layers=save_tables)
    tokenizer.save_pretrained(folder / "adapter")
    return folder / "adapter", saved.logits(model.eval(), with_last_ids(vocab))


@pytest.mark.parametrize(
    ("case", "vocab", "settings"),
    [
        (TIED, SIZE, {"modules_to_save": BOTH}),
        (UNTIED, SIZE + 2, {"trainable_token_indices": [SIZE + 1, 7, SIZE]}),
        long(TIED, SIZE, {"modules_to_save": ["lm_head"]}),
        long(TIED, SIZE + 2, {"modules_to_save": ["embed_tokens"]}),
        long(TIED, SIZE + 2, {"modules_to_save": ["lm_head"]}),
        long(TIED, SIZE + 2, {"modules_to_save": BOTH, "ensure_weight_tying": True}),
        long(TIED, SIZE, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        long(TIED, SIZE + 2, {}),
        long(TIED, SIZE + 2, {"trainable_token_indices": [SIZE, SIZE + 1]}),
        long(TIED, SIZE + 2, {"trainable_token_indices": [SIZE, SIZE + 1], "save_tables": False}),
        long(TIED, SIZE, {"trainable_token_indices": {"embed_tokens": [5, 6], "lm_head": [6, 9]}}),
        long(TIED, SIZE, {"trainable_token_indices": {"lm_head": [6, 9]}}),
        long(UNTIED, SIZE + 2, {"modules_to_save": BOTH}),
        long(UNTIED, SIZE, {"modules_to_save": ["lm_head"], "trainable_token_indices": [5, SIZE - 1]}),
        long(
            "gemma3-vision",
            SIZE + 2,
            {"trainable_token_indices": [SIZE, SIZE + 1], "target_modules": ["up_proj"]},
        ),
    ],
)
def test_from_peft_and_back(tmp_path, id_rows, case, vocab, settings):
    folder, theirs = adapter(tmp_path, case, vocab, **settings)
    ids = with_last_ids(vocab)
    assert_close(tpu_tune.load(folder, simulate=2)(ids), theirs)
    run = runs.train(folder, id_rows, tmp_path / "run", steps=1, learning_rate=0)
    assert_close(saved.logits(from_peft(run.export(tmp_path / "peft", format="peft")), ids), theirs)
    assert_close(saved.logits(saved.loaded(run.export(tmp_path / "hf")), ids), theirs)
    before, after = (transformers.AutoTokenizer.from_pretrained(f) for f in (folder, tmp_path / "hf"))
    assert after.get_vocab() == before.get_vocab()


@pytest.mark.slow
@pytest.mark.long
def test_an_adapter_that_dropped_the_spare_rows(tmp_path):
    folder, theirs = adapter(tmp_path, TIED, SIZE - 5, modules_to_save=BOTH)
    assert_close(tpu_tune.load(folder, simulate=2)(with_last_ids(SIZE - 5)), theirs)


@pytest.mark.parametrize(
    ("case", "grows", "settings"),
    [
        (UNTIED, True, {}),
        (TIED, True, {"modules_to_save": BOTH}),
        long(TIED, True, {}),
        long(TIED, True, {"modules_to_save": "lm_head"}),
        long(TIED, False, {"modules_to_save": "embed_tokens"}),
        long(UNTIED, True, {"modules_to_save": "embed_tokens"}),
        long("gemma2", True, {}),
        long("bigcode", True, {"modules_to_save": BOTH}),
    ],
)
def test_to_peft_and_transformers(tmp_path, case, grows, settings):
    base, vocab = saved.save(tmp_path / "base", case), SIZE + 2 * grows
    tokens = new_tokens(base, vocab) if grows else None
    text = "The fox" + "".join((tokens or [])[-3:]) + " jumps."
    data = models.write_rows(tmp_path / "texts.jsonl", [{"text": text}] * 32)
    run = runs.train(base, data, tmp_path / "run", steps=3, add_tokens=tokens, **settings)
    ids = with_last_ids(vocab)
    ours = run.model(ids)
    out = run.export(tmp_path / "peft", format="peft")
    assert_close(saved.logits(from_peft(out), ids), ours)
    assert_close(saved.logits(saved.loaded(run.export(tmp_path / "hf")), ids), ours)
    assert_close(tpu_tune.load(out, simulate=1)(ids), ours)
    for folder in (out, tmp_path / "hf") if grows else ():
        assert vocab - 1 in transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("case", ["gemma", "llama3", "qwen2"])
def test_to_keras_hub(tmp_path, case):
    import keras_hub

    presets.causal_lm(case).save_to_preset(tmp_path / "base")
    tokens = [f"<new{n}>" for n in range(100)]
    text = "The fox<new99> jumps <new3> over"
    data = models.write_rows(tmp_path / "texts.jsonl", [{"text": text}] * 32)
    run = runs.train(tmp_path / "base", data, tmp_path / "run", steps=2, add_tokens=tokens)
    out = run.export(tmp_path / "out", format="keras-hub")
    theirs = keras_hub.models.CausalLM.from_preset(str(out))
    expected = tpu_tune.inspect_data(run.path, data).tokens // 32
    ids = [int(i) for i in theirs.preprocessor.tokenizer(text)]
    assert max(ids) >= presets.VOCAB
    assert tpu_tune.inspect_data(out, data).tokens // 32 == expected <= len(ids) + 2
    assert_close(presets.logits(theirs.backbone, np.array([ids])), run.model(np.array([ids])))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("gemma", {"modules_to_save": "lm_head"}, "untied its head"),
        ("llama2", {"add_tokens": "<new>"}, "other ids than in training"),
    ],
)
def test_what_keras_hub_cannot_hold_is_refused(tmp_path, id_rows, case, settings, message):
    presets.causal_lm(case).save_to_preset(tmp_path / "base")
    run = runs.train(tmp_path / "base", id_rows, tmp_path / "run", steps=1, **settings)
    with pytest.raises(UserError, match=message):
        run.export(tmp_path / "out", format="keras-hub")
    assert not (tmp_path / "out").exists()
