"""Logits, training and exports against transformers and PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import tpu_tune
from tests.support import models, reference, runs
from tests.support.processes import SMOLLM
from tpu_tune.train.stored import open_model

IDS = np.random.default_rng(0).integers(4, models.VOCAB, (2, 40))
SIZES = {"vocab_size": models.VOCAB, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-3}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True),
    "llama3": transformers.LlamaConfig(
        **SIZES,
        tie_word_embeddings=True,
        rope_parameters=LLAMA_3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ),
    "linear-rope": transformers.LlamaConfig(
        **SIZES,
        hidden_act="gelu",
        rope_parameters={"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    ),
    "gemma": transformers.GemmaConfig(**SIZES | {"num_key_value_heads": 1}),
    "mistral": transformers.MistralConfig(**SIZES, sliding_window=7),
    "mixtral": transformers.MixtralConfig(**SIZES, sliding_window=7, num_local_experts=4),
    "qwen3-moe": transformers.Qwen3MoeConfig(
        **SIZES, moe_intermediate_size=24, num_experts=8, num_experts_per_tok=3
    ),
    "granitemoe": transformers.GraniteMoeConfig(
        **SIZES,
        attention_bias=True,
        embedding_multiplier=3.0,
        logits_scaling=2.0,
        residual_multiplier=0.5,
        attention_multiplier=0.1,
    ),
}


def saved_by_transformers(folder, family):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family])
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_same_logits(ours, theirs, ids=IDS, within=1e-4):
    with torch.no_grad():
        difference = np.abs(ours(ids) - theirs(torch.tensor(ids)).logits.numpy()).max()
    print(f"largest difference in logits: {difference:.1e}")
    assert difference < within


def assert_exports_match(run, base, folder, **how):
    assert_same_logits(run.model, loaded(run.export(folder / "hf", dtype="float32")), **how)
    if "lora_a" in "".join(runs.weights(run.model)):
        adapter = run.export(folder / "peft", format="peft")
        adapted = peft.PeftModel.from_pretrained(loaded(base), adapter)
        assert peft.get_peft_model_state_dict(adapted).keys() == peft.load_peft_weights(str(adapter)).keys()
        assert_same_logits(run.model, adapted, **how)


@pytest.mark.parametrize("family", CONFIGS)
def test_small_random_models(tmp_path, family):
    folder = saved_by_transformers(tmp_path, family)
    assert_same_logits(tpu_tune.load(folder, mesh="fsdp=4,model=2"), loaded(folder))


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_exports_after_training(tmp_path, id_rows, family, method):
    base = saved_by_transformers(tmp_path / "base", family)
    run = runs.train(
        base, id_rows, tmp_path / "run", method=method, steps=4, mesh="fsdp=4,model=2", simulate=8
    )
    assert_exports_match(run, base, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"lora_targets": "ffw_gating_2"}),
        ("qwen3-moe", {}),
        ("granitemoe", {}),
        ("granitemoe", {"method": "full"}),
    ],
)
def test_exports_of_experts(tmp_path, id_rows, family, settings):
    base = saved_by_transformers(tmp_path / "base", family)
    run = runs.train(
        base, id_rows, tmp_path / "run", steps=4, mesh="expert=2,model=2", simulate=4, **settings
    )
    assert_exports_match(run, base, tmp_path)


@pytest.mark.parametrize("family", ["llama3", "gemma"])
def test_a_grown_model_in_transformers(tmp_path, family):
    dense = saved_by_transformers(tmp_path / "dense", family)
    grown = loaded(tpu_tune.grow(dense, tmp_path / "grown", experts=4))
    assert_same_logits(lambda ids: grown(torch.tensor(ids)).logits.numpy(), loaded(dense))


def test_full_tuning_follows_torchs_adamw(tmp_path):
    base = saved_by_transformers(tmp_path / "base", "llama")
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
    assert_same_logits(
        lambda rows: np.stack([reference.logits(*stored, ids) for ids in rows]), loaded(tmp_path)
    )


def test_smollm2_before_and_after_training(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    chat = [{"role": "user", "content": "What is 12 times 7?"}, {"role": "assistant", "content": "It is 84."}]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    our_ids, labels = open_model(SMOLLM).tokenizer().encode_chat(chat)
    assert our_ids == ids
    assert tokenizer.decode([label for label in labels if label != -100]) == "It is 84.<|im_end|>"
    how = {"ids": np.array([ids]), "within": 1e-3}
    assert_same_logits(tpu_tune.load(SMOLLM, simulate=2), loaded(SMOLLM), **how)

    data = models.write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    run = runs.train(SMOLLM, data, tmp_path / "run", steps=2, seq_len=64, batch_size=1, learning_rate=1e-3)
    assert_exports_match(run, SMOLLM, tmp_path, **how)
    assert (
        json.loads((tmp_path / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == SMOLLM
    )
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").apply_chat_template(chat)["input_ids"]
        == ids
    )
