import pytest

from tests.support import models
from tpu_tune import UserError
from tpu_tune.data.examples import read_examples
from tpu_tune.data.tokenizer import Tokenizer
from tpu_tune.settings import BatchSettings

HI = {"role": "user", "content": "hi"}


@pytest.fixture
def read(tmp_path, llama):
    tokenizer = Tokenizer(llama, [], models.VOCAB)

    def read(rows, **columns):
        path = models.write_rows(tmp_path / "rows.jsonl", rows)
        return read_examples(str(path), BatchSettings(**columns), models.VOCAB, lambda: tokenizer)

    read.decode = tokenizer.decode
    return read


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "hi", "response": "yo"}, {}),
        ({"prompt": "hi", "completion": "yo"}, {}),
        ({"q": "hi", "a": "yo", "text": "x"}, {"prompt_column": "q", "response_column": "a"}),
        ({"messages": [HI, {"role": "assistant", "content": "yo"}]}, {}),
    ],
)
def test_every_chat_shape_gives_the_same_tokens(read, row, columns):
    (example,) = read([row], **columns).items
    assert read.decode(example.ids.tolist()) == "<turn>user\nhi</s>\n<turn>assistant\nyo</s>\n"
    assert read.decode(example.labels[example.labels != -100].tolist()) == "yo</s>"


def test_ids_are_taken_as_they_are_without_a_tokenizer(tmp_path):
    rows = [{"input_ids": [5, 6, 7, 0], "labels": [-100, 9, 7, 0], "attention_mask": [1, 1, 1, 0]}]
    path = models.write_rows(tmp_path / "ids.jsonl", rows)
    (example,) = read_examples(str(path), BatchSettings(), 10, tokenizer=None).items
    assert (example.ids.tolist(), example.labels.tolist()) == ([5, 6, 7], [-100, 9, 7])


def test_long_text_is_split_and_every_token_is_a_target_once(read):
    pieces = read([{"text": "abcdefghijklmnopq"}]).fitted(8).items
    assert max(len(piece.ids) for piece in pieces) == 8
    assert "".join(read.decode(piece.labels[1:].tolist()) for piece in pieces) == "abcdefghijklmnopq</s>"


def test_skipped_examples_are_counted_and_named(read, capsys):
    answer = {"role": "assistant", "content": "yo"}
    examples = read([{"messages": m} for m in ([HI, answer], [HI], [HI, answer] * 3)]).fitted(32)
    assert (len(examples.items), examples.skipped) == (1, 2)
    warnings = capsys.readouterr().err
    assert "(line 3) longer than --seq-len 32; --seq-len 75 keeps all" in warnings
    assert "(line 2) without a token to train" in warnings
    with pytest.raises(UserError, match="Nothing is left"):
        examples.fitted(4)


def test_the_eval_split_takes_whole_examples(read):
    examples = read([{"text": letter * 50} for letter in "abcdefghij"])
    kept, held = ({piece.line for piece in part.fitted(16).items} for part in examples.split(0.2, seed=1))
    assert (len(kept), len(held), kept & held) == (8, 2, set())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "a", "answer": "b"}], "columns are: question, answer.*--prompt-column"),
        ([{"prompt": "a", "response": "b", "text": "c"}], "Cannot tell"),
        ([{"text": "a"}, {"body": "b"}], "line 2: there is no column 'text'"),
        ([{"text": None}], "line 1: 'text' must be text"),
        ([{"text": "\ud800"}], "surrogate"),
        ([{"messages": [HI | {"role": "robot"}]}], "role 'robot'"),
        ([{"messages": [HI | {"tool_calls": [{}]}]}], "'tool_calls', which would be left out"),
        ([{"messages": [HI | {"role": "assistant"}]}], "line 1: The chat starts with an answer"),
        ([{"input_ids": [1, 301]}], "id 301 is outside"),
        ([{"input_ids": [1, 2], "labels": [2]}], "2 input_ids but 1 labels"),
    ],
)
def test_bad_rows(read, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows)


def test_a_system_column_starts_the_chat(read):
    (example,) = read([{"System": "be brief", "prompt": "hi", "response": "yo"}]).items
    assert read.decode(example.ids.tolist()).startswith("<turn>system\nbe brief</s>\n<turn>user\nhi")


def test_a_blank_answer_is_skipped_aloud(read, capsys):
    rows = [{"prompt": "hi", "response": "yo"}, {"prompt": "hi", "response": " "}]
    assert read(rows).fitted(64).skipped == 1
    assert "(line 2) without a token to train" in capsys.readouterr().err


def test_a_mask_that_would_be_ignored_is_refused(read):
    with pytest.raises(UserError, match="'completion_mask' would be ignored"):
        read([{"input_ids": [5, 6], "completion_mask": [0, 1]}])
