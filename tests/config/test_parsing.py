import numpy as np
import pytest

from tpu_tune import UserError
from tpu_tune.config.commands import GenerateSettings
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import TrainSettings

NEEDED = {"model": "m", "data": "d", "output": "o"}


def test_keywords_win_over_the_file(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("model: m\ndata: d\nlora_rank: 4\nlearning_rate: 1e-4\nepochs: 3\nmesh: {fsdp: 2}\n")
    settings = parse(TrainSettings, {"output": tmp_path, "lora_rank": 8, "steps": 5}, config)
    assert (settings.lora_rank, settings.learning_rate, settings.steps, settings.epochs) == (8, 1e-4, 5, None)
    assert settings.mesh == {"batch": 1, "expert": 1, "fsdp": 2, "model": 1}
    assert settings.output == str(tmp_path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lora_rnak": 4}, "Unknown setting 'lora_rnak'. Did you mean 'lora_rank'"),
        ({"steps": 0}, "--steps. It must be at least 1"),
        ({"steps": 1.5}, "whole number"),
        ({"steps": True}, "whole number"),
        ({"steps": np.True_}, "whole number"),
        ({"steps": 1e30}, "too large"),
        ({"ema": 1}, "It must be below 1"),
        ({"lora_alpha": 0}, "It must be above 0"),
        ({"lora_rank": 10**6}, "It must be at most 16384"),
        ({"lora_targets": ["query", 1]}, "list of names"),
        ({"data_weights": "1,0"}, "numbers above 0"),
        ({"learning_rate": float("nan")}, "must be a number"),
        ({"method": "qlora"}, "Choose from: lora, full"),
        ({"packing": "no"}, "true or false"),
        ({"mesh": "fsdp:8"}, "axis=size"),
        ({"mesh": "fsbp=8"}, "no mesh axis 'fsbp'. Did you mean 'fsdp'"),
        ({"mesh": "fsdp=2,fsdp=4"}, "appears twice"),
        ({"mesh": {"model": 0}}, "at least 1"),
        ({"steps": 2, "epochs": 1}, "Keep one"),
        ({"eval_every": 2}, "--eval-data or --eval-split"),
        ({"output": None}, "Missing --output"),
    ],
)
def test_bad_settings_name_the_cause(given, message):
    with pytest.raises(UserError, match=message):
        parse(TrainSettings, NEEDED | given)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nsteps: 2\n", "line 2.*'steps' appears twice"),
        ("steps: !!python/object/apply:os.getcwd []\n", "bad YAML"),
        ("- steps\n", "holds a list"),
        ("steps:\u00a01\nseed: 2\n", "no-break space"),
        ("mesh:\n\tfsdp: 2\n", "line 2.*Indent with spaces"),
        ('output: "runs\\sums"\n', "single quotes around a backslash"),
        ("lora-rank: 4\n", "in .*run.yaml. Did you mean 'lora_rank'"),
    ],
)
def test_bad_config_files(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse(TrainSettings, NEEDED, tmp_path / "run.yaml")


def doubling(first, pattern, lines=40):
    """Each line stands for two of the one before."""
    later = (f"a{n}: &a{n} " + pattern.replace("*", f"*a{n - 1}") for n in range(1, lines))
    return "\n".join([f"a0: &a0 {first}", *later])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling("[x]", "[*, *]"), "aliases written out"),
        (doubling("{x: 1}", "{<<: [*, *]}"), "aliases written out"),
        (doubling("x" * 9000, "[*, *]", lines=11), "aliases written out"),
        ("data: &loop [a, *loop]", "inside its own anchor"),
        ("data: " + "[" * 5000, "nested too deeply"),
        ("steps: !!int " + "1:" * 5000 + "1", "number is too long"),
        ("epochs: " + "1:" * 5000 + "1.0", "number is too long"),
        ("packing: !!bool maybe", "line 1.*no bool"),
        ("output: !!timestamp soon", "line 1.*no timestamp"),
        ('{"text": "a row"}\n' * 300_000, "too large.*--data"),
        (f"? {'k' * 9000}\n: 1", "Unknown setting 'kkk.*characters"),
    ],
    ids=range(11),
)
def test_a_config_that_would_blow_up_gets_a_short_refusal(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as refusal:
        parse(TrainSettings, NEEDED, tmp_path / "run.yaml")
    assert len(str(refusal.value)) < 1000


def test_aliases_of_a_usual_size_work(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "<<: {steps: 3}\nmodel: m\noutput: o\ndata: &d [a, b]\neval_data: *d\n"
    )
    settings = parse(TrainSettings, {}, tmp_path / "run.yaml")
    assert (settings.steps, settings.eval_data) == (3, ("a", "b"))


def test_an_empty_list_of_data_weights_is_no_weights(tmp_path):
    (tmp_path / "run.yaml").write_text("data_weights: []\n")
    assert not parse(TrainSettings, NEEDED, tmp_path / "run.yaml").data_weights


def test_a_huge_value_is_not_echoed():
    nested = ["x"]
    for _ in range(12):
        nested = [nested] * 9
    with pytest.raises(UserError, match=r"Bad value .* It must be text\.$") as refusal:
        parse(TrainSettings, NEEDED | {"data": nested})
    assert len(str(refusal.value)) < 500


def test_only_a_config_file_is_told_of_yaml(tmp_path):
    (tmp_path / "run.yaml").write_text("system: 12\n")
    with pytest.raises(UserError, match="In YAML, put it in quotes"):
        parse(TrainSettings, NEEDED, tmp_path / "run.yaml")
    with pytest.raises(UserError, match=r"It must be text\.$"):
        parse(TrainSettings, NEEDED | {"system": 12})


def test_top_p_is_not_ignored_by_greedy_decoding():
    with pytest.raises(UserError, match="--temperature"):
        parse(GenerateSettings, {"model": "m", "prompt": "p", "top_p": 0.9})


def test_yaml_has_no_octal_numbers_or_dates(tmp_path):
    (tmp_path / "run.yaml").write_text("model: m\ndata: d\nsteps: 0100\noutput: 2026-02-30\n")
    settings = parse(TrainSettings, {}, tmp_path / "run.yaml")
    assert (settings.steps, settings.output) == (100, "2026-02-30")


@pytest.mark.parametrize(("mesh", "kept"), [("stage=2", 4), ("stage=4", None)])
def test_a_runs_schedule_holds_for_its_own_mesh_alone(tmp_path, mesh, kept):
    config = tmp_path / "config.yaml"
    config.write_text(
        "record: {}\nvirtual_stages: 4\nmesh: {batch: 1, expert: 1, stage: 2, fsdp: 1, model: 1}"
    )
    given = {"model": "m", "data": "d", "output": "o", "mesh": mesh}
    assert parse(TrainSettings, given, config).virtual_stages == kept


def test_numbers_come_as_text_and_from_numpy():
    given = {"steps": "1e3", "seq_len": np.int64(64), "ema": np.float32(0.5), "lora_alpha": 8}
    settings = parse(TrainSettings, NEEDED | given)
    values = [getattr(settings, name) for name in given]
    assert values == [1000, 64, 0.5, 8]
    assert list(map(type, values)) == [int, int, float, float]
