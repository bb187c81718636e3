import re
from pathlib import Path

import pytest
from rich.cells import cell_len

import tpu_tune
from tests.support import models
from tpu_tune.console.display import warn
from tpu_tune.console.tables import Table
from tpu_tune.doctor import checks


def test_cells_stay_text():
    table = Table("t", ["rule"], [["[bold]<b>\x1b[2J"]], ["<script>"])
    assert "[bold]<b>\\x1b[2J" in str(table)
    assert "&lt;b&gt;" in table.html()
    assert "<script>" not in table.html()


def widest(shown):
    return max(map(cell_len, str(shown).splitlines()))


def test_long_cells_fold_and_lose_nothing():
    name, wide = "folder/" * 30, "語" * 70
    table = Table("t " * 80, ["Source", "Words", "Count"], [[name, wide, "1,234,567"]], ["a note " * 40])
    lines = str(table).splitlines()
    assert widest(table) <= 100
    assert "".join(re.findall(r"(?m)^[folder/]+(?= |$)", str(table))) == name
    assert str(table).count("語") == 70
    assert any(line.endswith(" 1,234,567") for line in lines)


def test_a_command_in_a_note_stays_on_one_line():
    command = "pip install --no-deps 'keras-hub>=0.32,<0.33'"
    table = Table("t", [], [], [f"{'Some words. ' * 7}Run {command}, and restart."])
    assert widest(table) <= 100
    assert command in str(table)


def test_a_warning_does_not_echo_a_huge_value(capsys):
    warn(f"a.csv has {'x' * 10**6}. Remove it.")
    assert re.fullmatch(
        r"Warning: a\.csv has x{,400} \[.* characters .*\] x{,400}\. Remove it\.\n", capsys.readouterr().err
    )


def assert_explained(table, plain):
    notes = " ".join(table.notes)
    for heading in set(table.header) - set(plain):
        assert re.search(rf"{re.escape(heading)}(, \w+)*:", notes), heading


@pytest.mark.parametrize(
    ("model", "mesh"),
    [("gemma_7b_en", "model=8"), ("Qwen/Qwen3-30B-A3B", "expert=4,stage=2,fsdp=2,seq=2,model=8")],
)
def test_a_layout_fits_and_explains_itself(model, mesh):
    layout = tpu_tune.describe_layout(model, mesh=mesh, quantize="int8")
    assert widest(layout) <= 100
    assert_explained(layout.table(), plain=["Variable"])
    row = re.search(r"\n  attention/attention_output/kernel .* (\d+)\n", str(layout))
    assert f"\nRule {row[1]}: decoder_block.*/attention_output/kernel\n" in str(layout)


@pytest.mark.parametrize(
    ("model", "tpu", "mesh"),
    [
        ("gemma_7b_en", "v5e-1", None),
        ("Qwen/Qwen3-30B-A3B", "v6e-256", "batch=2,expert=8,stage=2,fsdp=2,seq=2,model=2"),
    ],
)
def test_a_plan_fits_and_explains_itself(model, tpu, mesh):
    plan = tpu_tune.plan(model=model, tpu=tpu, mesh=mesh, compile=False)
    assert widest(plan) <= 100
    choices, details, _ = plan.tables()
    assert_explained(choices, plain=[])
    assert_explained(details, plain=["#"])
    assert all(f" {row['tokens_per_second']:,.0f}\n" in str(plan) for row in plan.candidates)


def test_the_tables_of_data_and_of_the_doctor_fit(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("customer-support-conversations/exported-from-the-help-desk")
    folder.mkdir(parents=True)
    rows = [{"what_the_customer_asked": "Where is it?", "what_the_agent_replied": "On its way."}] * 3
    file = models.write_rows(folder / "tickets-of-the-third-quarter.jsonl", rows)
    columns = {"prompt_column": "what_the_customer_asked", "response_column": "what_the_agent_replied"}
    assert widest(tpu_tune.inspect_data(llama, file, show=0, **columns)) <= 100
    assert widest(tpu_tune.clean_data(file, "clean.jsonl", **columns)) <= 100
    findings = [*checks.versions(), checks.Finding("Disk for Hub models", "ok", f"2 GiB free in {file}" * 2)]
    assert widest(checks.Diagnosis(findings)) <= 100
