"""`generate`, `score` and `chat` on the command line."""

import io
import json

import pytest

from tests.support import decoding, models, styles
from tests.support.data import turns
from tpu_tune.api.chatting import _without_reasoning
from tpu_tune.cli.main import main


@pytest.fixture
def command(folder, capsys):
    def run(name, *flags, status=0):
        capsys.readouterr()
        assert main([name, "--model", str(folder), "--simulate", "1", *map(str, flags)]) == status
        return capsys.readouterr()

    return run


def lines(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def test_samples_are_json_lines_and_the_cut_off_ones_are_counted(command, model):
    printed = command(
        "generate", "--prompt", "Tea?", "--n", 2, "--temperature", 1, "--max-new-tokens", 5, "--details"
    )
    expected = model.generate("Tea?", n=2, temperature=1, max_new_tokens=5, details=True)
    for number, (line, own) in enumerate(zip(lines(printed), expected, strict=True)):
        assert line == {"prompt": "Tea?", "sample": number, "completion": own.text} | {
            name: getattr(own, name) for name in ("finish_reason", "token_ids", "logprobs")
        }
    assert "2 of 2 answer(s) were cut off at 5 tokens" in printed.err


@pytest.mark.slow
@pytest.mark.long
def test_a_simulated_tpu_generates_in_bfloat16_on_a_quantized_base(tmp_path, capsys):
    folder = models.write_model(
        tmp_path, models.MIXTRAL | {"head_dim": 128, "hidden_size": 64, "intermediate_size": 32}
    )
    flags = [
        "--model",
        str(folder),
        "--prompt",
        "Tea?",
        "--quantize",
        "int8",
        "--details",
        "--max-new-tokens",
        "3",
    ]
    for devices in ("v5e-8", "1"):
        assert main(["generate", *flags, "--simulate", devices]) == 0
    simulated, plain = lines(capsys.readouterr())
    assert simulated["token_ids"] == plain["token_ids"]
    assert simulated["logprobs"] == pytest.approx(plain["logprobs"], abs=0.1)


def test_a_stream_prints_the_same_text(command):
    flags = "--prompt", "Tea?", "--max-new-tokens", 20
    assert command("generate", *flags, "--stream").out == command("generate", *flags).out


def test_stop_flags_repeat_and_take_a_line_end_as_an_escape(command, monkeypatch):
    stops = []
    monkeypatch.setattr("tpu_tune.generation.engine.complete", lambda *given: stops.append(given[3].stop))
    command(
        "generate", "--prompt", "a", "--n", 2, "--temperature", 1, "--stop", r"\nQ: a,b", "--stop", r"-\\n"
    )
    assert stops == [("\nQ: a,b", "-\\n")]


def test_tools_come_from_a_json_file(command, model, monkeypatch, tmp_path):
    sent, file = decoding.answering(monkeypatch), tmp_path / "tools.json"
    file.write_text(json.dumps(styles.TOOLS), encoding="utf-8-sig")
    command("generate", "--prompt", "Tea?", "--tools", file, "--system", "Rhyme.")
    model.generate({"system": "Rhyme.", "prompt": "Tea?", "tools": styles.TOOLS})
    assert sent[0] == sent[1]
    file.write_text("[{name: weather}]")
    assert "tools.json is not JSON" in command("generate", "--prompt", "a", "--tools", file, status=2).err


def test_rows_of_text_or_of_token_ids_are_prompts_too(command, model, monkeypatch, tmp_path):
    sent = decoding.answering(monkeypatch)
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [5, 6, 7]},
        {"text": "Tea"},
    ]
    command("generate", "--prompts", models.write_rows(tmp_path / "rows.jsonl", rows), "--no-chat")
    model.generate("Tea", chat=False)
    assert sent == [[5, 6], [5, 6, 7], sent[3], sent[3]]


def test_rows_of_token_ids_have_their_labelled_answer_scored_and_take_no_system_message(
    command, model, tmp_path
):
    rows = models.write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": [70, 71, 72, 73], "labels": [-100, -100, 72, 73]}]
    )
    (line,) = lines(command("score", "--prompts", rows))
    losses = model.score([[70, 71, 72]], scoring_mode="loss", target_ids=[[71, 72, 73]])
    assert (line["tokens"], line["log_likelihood"]) == (
        2,
        pytest.approx(-float(losses[0, 1:].sum()), abs=1e-4),
    )
    assert "take no --system" in command("generate", "--prompts", rows, "--system", "Rhyme.", status=2).err


@pytest.mark.parametrize(
    ("prompt_end", "answer", "kept"),
    [
        ("", "<think>a</think> b", "b"),
        ("", "<think>a", ""),
        ("<think>\n", "a", ""),
        ("<think>\n", "a</think>b", "b"),
    ],
)
def test_reasoning_stays_out_of_later_turns(prompt_end, answer, kept):
    assert _without_reasoning(answer, prompt_end) == kept


def test_score_gives_likelihoods_of_answers_and_probabilities_of_choices(command, model, tmp_path):
    rows = models.write_rows(tmp_path / "rows.jsonl", [{"messages": turns("Tea?", a)} for a in ("ja", "no")])
    scored = lines(command("score", "--prompts", rows))
    assert [line["continuation"] for line in scored] == ["ja", "no"]
    assert [line["log_likelihood"] for line in scored] == pytest.approx(
        model.log_likelihood("Tea?", ["ja", "no"])
    )

    printed, expected = (
        command("score", "--prompts", rows, "--choices", "ja,no"),
        model.choice_probabilities("Tea?", ["ja", "no"]),
    )
    assert lines(printed)[1]["probabilities"] == pytest.approx(expected, rel=1e-4)
    assert lines(printed)[1]["choice"] == max(expected, key=expected.get)
    assert "Exact matches: 1 of 2" in printed.err
    assert "has no answer to score" in command("score", "--prompt", "Tea?", status=2).err


def test_a_chat_keeps_its_turns_until_it_is_reset(command, model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nTea\\\nor rum?\n/reset\nHi\n/exit\nUnheard\n"))
    monkeypatch.setattr("tpu_tune.cli.terminal_chat.printable", str)
    printed = command("chat", "--system", "Rhyme.", "--max-new-tokens", 6)
    first = model.generate("Hi", system="Rhyme.", max_new_tokens=6)
    second = model.generate(turns("Hi", first.strip(), "Tea\nor rum?"), system="Rhyme.", max_new_tokens=6)
    assert printed.out == f"{first}\n{second}\n{first}\n"


def test_in_a_terminal_a_turn_that_is_too_long_does_not_end_the_chat(command, monkeypatch):
    typed = io.StringIO("x" * 1100 + "\nHi\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    printed = command("chat", "--max-new-tokens", 6)
    assert "leave no room for an answer" in printed.err
    assert "1 of 1 answer(s) were cut off" in printed.err
