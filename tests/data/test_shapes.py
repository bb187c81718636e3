import json

import pytest

from tests.support import data, styles
from tests.support.data import turns
from tpu_tune import UserError

HI = {"role": "user", "content": "hi"}
PARTS = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]


@pytest.fixture
def tokenizer(llama):
    return data.tokenizer_in(llama)


@pytest.mark.parametrize(
    ("row", "columns", "announced"),
    [
        ({"prompt": "hi", "response": "yo"}, {}, "prompt and response (prompt, response)"),
        ({"Question ": "hi", "ANSWER": "yo", "id": 3}, {}, "(question, answer). Not used: id."),
        ({"q": "hi", "a": "yo", "text": "x"}, {"prompt_column": "q", "response_column": "a"}, "(q, a)"),
        ({"a.b": "h", "c d": "i", "output": "yo"}, {"prompt_template": "{a.b}{c d}"}, "(a.b, c d, output)"),
        ({"instruction": "hi", "input": "", "output": "yo", "text": "all"}, {}, "Alpaca"),
        ({"prompt": [HI], "completion": turns("", "yo")[1:]}, {}, "(prompt, completion)"),
        ({"messages": turns("hi", "yo")}, {}, "messages"),
        (turns("hi", "yo"), {}, "messages"),
        (("hi", "yo"), {}, "prompt and response"),
        ({"prompt": "hi", "chosen": turns("hi", "yo")}, {"response_column": "chosen"}, "messages (chosen)"),
        ({"prompt": "hi", "output": turns("hi", "yo")}, {}, "(prompt, output)"),
        ({"instruction": "hi", "input": "", "out": "yo"}, {"response_column": "out"}, "Alpaca"),
        ({"messages": json.dumps(turns("hi", "yo"))}, {}, "messages"),
        (
            {"messages": [{"Role": " User", "content": PARTS, "name": None}, *turns("", "yo")[1:]]},
            {},
            "messages",
        ),
        (
            {"conversations": [{"from": "Human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
            {},
            "ShareGPT",
        ),
    ],
)
def test_every_chat_shape_gives_the_same_tokens(tokenizer, capsys, row, columns, announced):
    ((ids, labels),) = data.items([row], tokenizer, **columns)
    assert tokenizer.decode(ids) == "<turn>user\nhi</s>\n<turn>assistant\nyo</s>\n"
    assert data.trained_runs(tokenizer, labels) == ["yo</s>"]
    assert announced in capsys.readouterr().err


def test_alpaca_with_all_its_columns(tokenizer):
    row = {"System": "s", "history": [["a", "b"]], "instruction": "Add", "input": "1, 2", "output": 3}
    ((ids, labels),) = data.items([row], tokenizer)
    expected = [{"role": "system", "content": "s"}, *turns("a", "b", "Add\n\n1, 2", "3")]
    assert (ids, labels) == data.encode_chat(tokenizer, expected)
    assert tokenizer.decode(ids).startswith("<turn>system\ns</s>\n<turn>user\na")


def test_each_spelling_of_a_tool_call_gives_the_same_tokens(llama):
    tokenizer = data.tokenizer_in(llama, chat_template=styles.QWEN_3)
    as_text = styles.FUNCTION | {"arguments": json.dumps(styles.FUNCTION["arguments"])}
    wanted = data.encode_chat(tokenizer, styles.WITH_TOOLS, tools=styles.TOOLS)
    for call, result in (
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": as_text}]}, "tool"),
        ({"role": "assistant", "function_call": as_text}, "function"),
        ({"from": "function_call", "value": styles.CALL}, "observation"),
    ):
        chat = [styles.WITH_TOOLS[0], call, styles.WITH_TOOLS[2] | {"role": result}, *styles.WITH_TOOLS[3:]]
        assert data.encode_chat(tokenizer, chat, tools=json.dumps(styles.TOOLS)) == wanted


def test_answers_that_are_context_are_not_trained(tokenizer):
    chat = turns("a", "b", "c", "d")
    for row in (
        {"messages": [chat[0], chat[1] | {"weight": 0}, *chat[2:]]},
        {"prompt": chat[:3], "completion": "d"},
    ):
        assert data.trained_runs(tokenizer, data.items([row], tokenizer)[0][1]) == ["d</s>"]


def test_in_a_mix_the_flags_go_to_the_sources_with_those_columns(tokenizer):
    corpus = data.corpus([[{"body": "a", "text": "x"}], ["b"]], tokenizer, text_column="body")
    assert [tokenizer.decode(source[0][0].tolist()) for source in corpus.sources] == ["<s>a</s>", "<s>b</s>"]


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        ([{"q": "a", "a": "b"}], {}, "columns are: q, a.*--prompt-column"),
        ([{"prompt": "a", "response": "b", "text": "c"}], {}, "Cannot tell"),
        ([{"a": "a", "b": "b"}], {"prompt_template": "{a}"}, "Add --response-column"),
        ([{"a": "a", "output": "b"}], {"prompt_template": "{a.__class__}"}, "no column 'a.__class__'"),
        ([{"a": "a", "output": "b"}], {"prompt_template": "{a:>999}"}, "a column's name and nothing else"),
        ([{"a": "a", "output": "b"}], {"prompt_template": "a"}, "names no column"),
        ([{"text": "a"}, {"body": "b"}], {}, "line 2: there is no column 'text'.*--skip-bad-rows"),
        ([{"text": None}], {}, "line 1: 'text' must be text"),
        ([{"text": "\ud800"}], {}, "surrogate"),
        ([{"messages": [HI | {"role": "robot"}]}], {}, "role 'robot'"),
        ([{"messages": [HI | {"audio": "a"}]}], {}, "'audio', which would be left out"),
        ([{"messages": [HI | {"content": [{"type": "image_url"}]}]}], {}, "type 'image_url'"),
        ([{"messages": [HI | {"role": "assistant"}]}], {}, "line 1: The chat starts with an answer"),
        ([{"messages": [HI] * 1001}], {}, "limit of 1,000 messages"),
        ([{"input_ids": [1, 301]}], {}, "id 301 is outside"),
        ([{"input_ids": [1, 2], "labels": [2]}], {}, "2 input_ids but 1 labels"),
        ([{"input_ids": [5, 6], "completion_mask": [0, 1]}], {}, "'completion_mask' would be ignored"),
    ],
)
def test_bad_rows(tokenizer, rows, columns, message):
    with pytest.raises(UserError, match=message):
        data.corpus(rows, tokenizer, **columns)
