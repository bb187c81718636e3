"""A setting of TRL or PEFT is refused with ours, spelled as the user would type it."""

import dataclasses

import pytest

import tpu_tune
from tpu_tune import UserError
from tpu_tune.cli.main import main
from tpu_tune.config import trl_names
from tpu_tune.config.commands import EvalSettings, GenerateSettings
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import TrainSettings
from tpu_tune.config.values import checked_value
from tpu_tune.console import spelling

NEEDED = {"model": "m", "data": "d", "output": "o"}
THEIRS = [name for names in trl_names.ADVICE for name in names.split()]
# Their name and a value. Then ours: as a flag, as a YAML key and as a keyword.
CASES = [
    ("max_length", 512, "--seq-len, with the same value", "'seq_len', with", "`seq_len`, with"),
    ("max_seq_length", 512, "--seq-len", "'seq_len'", "`seq_len`"),
    ("r", 8, "--lora-rank", "'lora_rank'", "`lora_rank`"),
    ("target_modules", "q_proj", "--lora-targets", "'lora_targets'", "`lora_targets`"),
    ("warmup_ratio", 0.1, "--warmup-steps, with the ratio ×", "'warmup_steps'", "`warmup_steps`"),
    ("gradient_accumulation_steps", 4, "--microbatch-size", "'microbatch_size'", "`microbatch_size`"),
    ("per_device_train_batch_size", 2, "--batch-size to per_device", "'batch_size' to", "`batch_size` to"),
    ("max_steps", -1, "--steps", "'steps'", "`steps`"),
    ("bf16", True, "--dtype bfloat16", "'dtype: bfloat16'", "dtype='bfloat16'"),
    ("gradient_checkpointing", True, "--recompute full", "'recompute: full'", "recompute='full'"),
    ("load_in_4bit", True, "--quantize int4", "'quantize: int4'", "quantize='int4'"),
    ("fsdp", "full_shard", "--mesh fsdp=8", "'mesh: fsdp=8'", "mesh='fsdp=8'"),
]


def command_error(capsys, *arguments):
    assert main(["train", "--model", "m", "--data", "d", "--output", "o", *map(str, arguments)]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(("name", "value", "flag", "key", "keyword"), CASES, ids=[case[0] for case in CASES])
def test_ours_is_named(name, value, flag, key, keyword, tmp_path, capsys, monkeypatch):
    assert flag in command_error(capsys, f"--{name}", value)
    assert flag in command_error(capsys, f"--{name.replace('_', '-')}={value}")
    (tmp_path / "sft.yaml").write_text(f"{name}: {value}\n")
    error = command_error(capsys, tmp_path / "sft.yaml")
    assert all(part in error for part in ("sft.yaml", f"'{name}'", key))
    monkeypatch.delenv(spelling.CALLER, raising=False)
    with pytest.raises(UserError) as refusal:
        tpu_tune.finetune(**NEEDED, **{name: value})
    assert keyword in str(refusal.value)
    assert "--" not in str(refusal.value)


def test_all_are_named_at_once(capsys):
    error = command_error(
        capsys, "--no-bf16", "-r", 8, "--seed", 1, "--save_steps", 5, "--save_strategy", "no"
    )
    assert [line.partition(":")[0].strip() for line in error.splitlines()[1:]] == [
        "'bf16'",
        "'r'",
        "'save_steps', 'save_strategy'",
    ]


def test_a_whole_config_of_theirs_gets_a_message_that_is_not_cut():
    with pytest.raises(UserError, match=r"\d+ more follow once these are changed\.$") as refusal:
        parse(TrainSettings, dict.fromkeys(THEIRS, 1))
    assert "characters ..." not in str(refusal.value)


def test_advice_names_only_settings_and_values_that_train_takes():
    fields = {field.name: field for field in dataclasses.fields(TrainSettings)}
    assert len(set(THEIRS)) == len(THEIRS)
    assert not set(THEIRS) & set(fields)
    for advice in (*trl_names.ADVICE.values(), *trl_names.BAD_VALUE_HINTS.values()):
        for name, value in trl_names.OUR_SETTING.findall(advice):
            assert name in fields
            assert not value or checked_value(value, fields[name])


def test_a_command_is_not_told_of_a_setting_that_it_lacks():
    with pytest.raises(UserError, match="--seq-len"):
        parse(EvalSettings, {"max_length": 8})
    for name in ("max_length", "init_lora_weights"):
        with pytest.raises(UserError, match=f"Unknown setting '{name}'"):
            parse(GenerateSettings, {name: 8})


def test_their_values_for_our_names(capsys):
    assert "whole number. It counts steps, so multiply a ratio" in command_error(
        capsys, "--warmup_steps", 0.1
    )
    with pytest.raises(UserError, match="For QLoRA, take lora and add --quantize int4"):
        parse(TrainSettings, NEEDED | {"method": "qlora"})
