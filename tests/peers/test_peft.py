"""Adapters that PEFT wrote, evaluated and trained on."""

import json

import peft
import pytest
import torch

import tpu_tune
from tests.peers import saved
from tests.peers.saved import IDS, assert_close
from tests.support import runs
from tpu_tune import UserError


def adapter(folder, case, **settings):
    model = peft.get_peft_model(
        saved.loaded(saved.save(folder / "base", case)),
        peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings),
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter", saved.logits(model.eval())


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama3", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        (
            "qwen2",
            {"layers_to_transform": [0, 2], "rank_pattern": {"v_proj": 6}, "alpha_pattern": {"q_proj": 1}},
        ),
        ("bigcode-heads", {"target_modules": ["c_attn", "c_proj"]}),
        (
            "qwen3-moe",
            {
                "target_modules": ["q_proj"],
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            },
        ),
    ],
)
def test_logits_and_training_on(tmp_path, id_rows, case, settings):
    folder, theirs = adapter(tmp_path, case, **settings)
    assert_close(tpu_tune.load(folder, simulate=2)(IDS), theirs)
    run = runs.train(folder, id_rows, tmp_path / "run", steps=1, learning_rate=0)
    again = peft.AutoPeftModelForCausalLM.from_pretrained(run.export(tmp_path / "out", format="peft"))
    assert_close(saved.logits(again), theirs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds .*lm_head"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        tpu_tune.load(adapter(tmp_path, "qwen2", **settings)[0])


def test_a_wrong_or_missing_base(tmp_path):
    folder, _ = adapter(tmp_path, "qwen2")
    config = json.loads((folder / "adapter_config.json").read_text())
    for base, message in (
        (saved.save(tmp_path / "other", "qwen3"), "has shape"),
        (tmp_path / "gone", "base_model_name_or_path names"),
    ):
        (folder / "adapter_config.json").write_text(
            json.dumps(config | {"base_model_name_or_path": str(base)})
        )
        with pytest.raises(UserError, match=message):
            tpu_tune.load(folder)
