"""What `generate` asks the model, and the limits that it keeps to."""

import pytest

import tpu_tune
from tests.support import data, decoding, models, reference, styles
from tests.support.data import turns
from tpu_tune import UserError
from tpu_tune.api.generating import generate
from tpu_tune.api.report_samples import _prompts_and_answers
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.data.formats.dataset_format import NO_LOSS
from tpu_tune.generation import sizing

SHARE_GPT = [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Yes."}]
ROWS = {
    "system": {"system": "Rhyme.", "prompt": "Tea?", "response": "Yes."},
    "history": {"question": "Tea?", "history": [["Hi", "Hello."]], "answer": "Yes."},
    "tools": {"prompt": "Tea?", "tools": styles.TOOLS, "response": "Yes."},
    "Alpaca": {"instruction": "Choose.", "input": "Tea?", "system": "Rhyme.", "output": "Yes."},
    "blank extras": {"system": "", "history": [], "prompt": "Tea?", "response": "Yes."},
    "messages": {"messages": turns("Hi", "Hello.", "Tea?", "Yes."), "prompt": "Hi"},
    "calls": {"messages": styles.WITH_TOOLS[:4], "tools": styles.TOOLS},
    "ShareGPT": {"conversations": SHARE_GPT, "system": "Rhyme."},
    "two lists": {"prompt": turns("Hi", "Hello.", "Tea?"), "completion": turns("", "Yes.")[1:]},
}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return str(models.write_model(tmp_path_factory.mktemp("chatty"), models.LLAMA, styles.GEMMA))


@pytest.fixture
def sent(monkeypatch):
    """The ids that reach the model, which answers each prompt with nothing."""
    return decoding.answering(monkeypatch)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(
        "tpu_tune.checkpoints.loading.place", lambda *_: pytest.fail("The weights were loaded.")
    )


def from_rows(model, folder, rows, **settings):
    return generate(
        model=model, prompts=models.write_rows(folder / "rows.jsonl", rows), simulate=1, **settings
    )


def before_the_last_answer(model, row, **settings):
    """In the example that training makes of it."""
    ((ids, labels),) = data.items([row], open_model(model).tokenizer(), **settings)
    return ids[: max(at for at in range(1, len(ids)) if labels[at - 1] == NO_LOSS != labels[at])]


@pytest.mark.parametrize("name", ROWS)
def test_a_row_gets_the_prompt_that_training_builds(chatty, sent, tmp_path, name):
    from_rows(chatty, tmp_path, [ROWS[name]])
    assert sent == [before_the_last_answer(chatty, ROWS[name])]


def test_named_columns_and_a_prompt_template_keep_the_system_message(chatty, sent, tmp_path):
    row = {"system": "Rhyme.", "drink": "Tea", "label": "Yes."}
    for column in ({}, {"prompt_column": "drink"}):
        from_rows(chatty, tmp_path, [row], prompt_template="{drink}?", **column)
    from_rows(chatty, tmp_path, [row | {"drink": "Tea?"}], prompt_column="drink")
    assert sent == [before_the_last_answer(chatty, ROWS["system"])] * 3


def test_a_chat_is_found_in_a_column_of_any_name(chatty, sent, tmp_path):
    from_rows(chatty, tmp_path, [{"dialog": ROWS["messages"]["messages"], "by": {"role": "editor"}}])
    assert sent == [before_the_last_answer(chatty, ROWS["messages"])]


def test_a_chats_final_answer_is_what_is_expected(chatty, sent, tmp_path, capsys):
    chats = [turns("Tea?", "Yes."), turns("Tea?"), turns("Hush!", ""), styles.WITH_TOOLS[:2]]
    results = from_rows(chatty, tmp_path, [{"messages": chat} for chat in chats])
    assert results[0] == {
        "prompt": "Tea?",
        "completion": "",
        "finish_reason": "stop",
        "messages": turns("Tea?"),
        "expected": "Yes.",
    }
    assert [result.get("expected") for result in results] == ["Yes.", None, "", None]
    assert sent[0] == sent[1]
    assert "Exact matches: 1 of 2" in capsys.readouterr().err
    (result,) = from_rows(chatty, tmp_path, [ROWS["two lists"]], response_column="completion")
    assert result["expected"] == "Yes."


def test_python_takes_chats_and_rows(chatty, sent):
    model, chat = tpu_tune.load(chatty, simulate=1), ROWS["messages"]["messages"]
    assert model.generate(chat[:-1]) == ""
    assert model.generate([chat[:-1], {"system": "Rhyme.", "prompt": "Tea?"}, "Tea?"]) == [""] * 3
    names = ("messages", "messages", "system", "blank extras")
    assert sent == [before_the_last_answer(chatty, ROWS[name]) for name in names]
    with pytest.raises(UserError, match=r"prompts\[1\]: the chat ends with an answer"):
        model.generate(["Tea?", chat])


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (ROWS["system"], {"chat": False}, "line 2 has messages, a system message"),
        ({"messages": turns("", "Hello.")[1:]}, {}, "line 2: the chat has nothing to answer"),
        ({"prompt": "x" * 600}, {}, r"line 2 has 6\d\d tokens, which leave no room .* 512 positions"),
        ({"prompt": "x" * 10**5}, {}, "line 2 has 100,000 characters"),
        ({"prompt": "x"}, {"max_new_tokens": 10**9}, "more than the model's 512 positions"),
    ],
)
def test_refusals_come_before_the_weights(chatty, no_weights, tmp_path, row, settings, message):
    with pytest.raises(UserError, match=message):
        from_rows(chatty, tmp_path, [{"prompt": "Hi"}, row], **settings)


def test_a_cache_that_cannot_fit_is_refused_before_the_weights(no_weights, tmp_path):
    model = models.write_model(tmp_path / "long", models.LLAMA | {"max_position_embeddings": 2**40})
    with pytest.raises(UserError, match=r"needs [\d.]+ GiB on each device for its KV cache"):
        generate(model=model, prompt="Hi", max_new_tokens=2**39, simulate=1)


def test_the_slots_follow_the_devices_memory_unless_they_were_asked_for(chatty, monkeypatch):
    weights = sum(tensor.nbytes for tensor in models.random_tensors(models.LLAMA).values())
    # In float32: 512 keys and values of 2 layers with 2 heads of 8, and a last hidden state.
    slot, activations = 4 * (512 * 2 * 2 * 2 * 8 + 48), 4 * 32 * 256 * 48
    model, sizes = tpu_tune.load(chatty, simulate=1), []
    monkeypatch.setattr(
        "tpu_tune.generation.engine.complete", lambda setup, *_: sizes.append(setup.size.slots)
    )
    for room in (2**40, (activations + 8 * slot) / 0.75, (activations + 8 * slot) / 0.75 - 1):
        monkeypatch.setattr(sizing, "_device_bytes", lambda _, room=room: weights + room)
        model.generate(["Hi"] * 30)
    model.generate(["Hi"] * 30, batch_size=11)
    assert sizes == [32, 8, 4, 11]
    with pytest.raises(UserError, match=r"batch.size.30 needs 5.3 MiB .* Give .*batch.size.4\b"):
        model.generate(["Hi"] * 30, batch_size=30)


def test_each_answer_stops_at_the_last_position_and_that_is_said(tmp_path, capsys):
    folder = models.write_model(tmp_path, models.LLAMA | {"max_position_embeddings": 16}, template=None)
    tokenizer, prompts = open_model(str(folder)).tokenizer(), ["a fine old day", "a fine day"]
    completions = tpu_tune.load(folder, simulate=1).generate(prompts)
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = tokenizer.encode_prompt(prompt)
        new = reference.greedy(*reference.read_model(folder), ids, 16 - len(ids))
        assert completion == tokenizer.decode(new, ids)
    assert "2 answer(s) were cut off at the model's 16 positions" in capsys.readouterr().err


def test_a_reports_samples_are_prompted_alike(chatty, sent, tmp_path):
    row = ROWS["history"] | {"system": "Rhyme. " * 60}
    from_rows(chatty, tmp_path, [row])
    ((prompt, _),) = _prompts_and_answers(data.corpus([row], open_model(chatty).tokenizer()), 1)
    assert [prompt] == sent
