import json

import pytest

from tests.support import data, styles
from tests.support.data import turns
from tpu_tune import UserError
from tpu_tune.data.chat import prompts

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
            {"contents": [{"role": "user", "parts": PARTS}, {"role": "model", "parts": [{"text": "yo"}]}]},
            {},
            "messages (contents)",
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
        ([{"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a"}}]}]}], {}, "'fileData'"),
        ([{"messages": [HI | {"content": [{"text": "a", "image": {"format": "png"}}]}]}], {}, "type 'image'"),
        ([{"input_ids": [5, 6], "pixel_values": [0.5]}], {}, "'pixel_values' holds images"),
        ([{"text": "a", "messages": [HI], "preferred": "b", "non_preferred": "c"}], {}, "compares answers"),
        ([{"messages": [HI], "system": "a", "system_prompt": "b"}], {}, "different system messages"),
        ([{"messages": [HI] * 1001}], {}, "limit of 1,000 messages"),
        ([{"input_ids": [1, 301]}], {}, "id 301 is outside"),
        ([{"input_ids": [1, 2], "labels": [2]}], {}, "2 input_ids but 1 labels"),
        ([{"input_ids": [5, 6], "completion_mask": [0, 1]}], {}, "'completion_mask' would be ignored"),
    ],
)
def test_bad_rows(tokenizer, rows, columns, message):
    with pytest.raises(UserError, match=message):
        data.corpus(rows, tokenizer, **columns)


def trained(rows, tokenizer, **settings):
    return [data.trained_runs(tokenizer, labels) for _, labels in data.items(rows, tokenizer, **settings)]


CALL, RESULT = {"name": "f", "arguments": {"x": 1}}, {"y": "é"}
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object"}}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "s"}]},
    "tools": [{"functionDeclarations": [TOOL]}],
    "contents": [
        {"role": "user", "parts": [{"text": "h"}, {"text": "i"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 1}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": RESULT}}]},
        {"role": "model", "parts": [{"text": "hm", "thought": True}, {"text": "yo"}]},
    ],
}
BEDROCK = {
    "system": [{"text": "s"}],
    "toolConfig": {
        "tools": [
            {"toolSpec": {"name": "f", "description": "d", "inputSchema": {"json": {"type": "object"}}}}
        ]
    },
    "messages": [
        {"role": "user", "content": [{"text": "hi"}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c", "name": "f", "input": {"x": 1}}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"json": RESULT}]}}]},
        {
            "role": "assistant",
            "content": [{"reasoningContent": {"reasoningText": {"text": "hm"}}}, {"text": "yo"}],
        },
    ],
}
ANTHROPIC = {
    "system_prompt": "s",
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        HI,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": '{"y": "é"}'}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, "yo"]},
    ],
}


@pytest.mark.parametrize("row", [GEMINI, BEDROCK, ANTHROPIC], ids=["Gemini", "Bedrock", "Anthropic"])
def test_other_services_chats_give_the_tokens_of_openais(llama, row):
    tokenizer = data.tokenizer_in(llama, chat_template=styles.QWEN_3)
    chat = [
        {"role": "system", "content": "s"},
        HI,
        {"role": "assistant", "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": '{"y": "é"}'},
        {"role": "assistant", "content": "yo", "reasoning_content": "hm"},
    ]
    assert data.items([row], tokenizer) == [data.encode_chat(tokenizer, chat, tools=ANTHROPIC["tools"])]


@pytest.mark.parametrize("form", [lambda cell: cell, json.dumps], ids=["objects", "JSON text"])
@pytest.mark.parametrize("chosen", ["d", turns("", "d")[1], turns("", "d")[1:]])
def test_preference_rows_train_only_the_answer_that_is_named(tokenizer, chosen, form):
    chosen = chosen if chosen == "d" else form(chosen)
    rows = [{"messages": form(turns("a", "b", "c")), "chosen": chosen, "rejected": "e"}]
    for columns in ({}, {"prompt_column": "messages"}):
        with pytest.raises(UserError, match=r"compares answers \(chosen, rejected\).*--response-column"):
            data.corpus(rows, tokenizer, **columns)
    assert trained(rows, tokenizer, prompt_column="messages", response_column="chosen") == [["d</s>"]]


def test_a_chat_is_the_prompt_of_a_named_answer(tokenizer):
    rows = [{"conversations": turns("a", "b", "c"), "chosen": turns("", "d")[1]}]
    assert trained(rows, tokenizer, response_column="chosen") == [["d</s>"]]


@pytest.mark.parametrize(
    ("column", "good", "bad", "may_be_a_class"),
    [
        ("label", True, False, True),
        ("kto_tag", "TRUE", "FALSE", False),
        ("Rating", "thumbs_up", "thumbs_down", False),
        ("label", 1, 0, True),
        ("is_correct", "yes", "no", False),
        ("is_correct", 1, 0, False),
    ],
)
def test_an_answer_that_is_marked_as_bad_is_not_trained(tokenizer, column, good, bad, may_be_a_class):
    rows = [{"prompt": "q", "output": "a", column: good}, {"prompt": "q", "output": "b", column: bad}]
    with pytest.raises(UserError, match=f"line 2: '{column}' is .* marks a bad answer"):
        data.corpus(rows, tokenizer)
    assert trained(rows, tokenizer, skip_bad_rows=True) == [["a</s>"]]
    named = trained(rows, tokenizer, skip_bad_rows=True, response_column="output")
    assert named == [["a</s>"]] + [["b</s>"]] * may_be_a_class


@pytest.mark.parametrize("bad", [False, 0])
def test_a_label_beside_a_prompt_and_its_completion_is_a_verdict(tokenizer, bad):
    rows = [{"prompt": "q", "completion": "a", "label": bad}]
    with pytest.raises(UserError, match="marks a bad answer"):
        data.corpus(rows, tokenizer, prompt_column="prompt", response_column="completion")


def test_one_side_of_a_preference_is_no_comparison(tokenizer):
    assert trained([{"prompt": "q", "output": "a", "language_preferred": "en"}], tokenizer) == [["a</s>"]]


def test_a_label_can_be_the_answer_or_stand_beside_a_text(tokenizer):
    rows = [{"text": "a", "label": "false"}]
    assert trained(rows, tokenizer, prompt_column="text", response_column="label") == [["false</s>"]]
    assert trained(rows, tokenizer) == [["<s>a</s>"]]


@pytest.mark.parametrize("column", ["image", "Images", "audios", "video_path"])
def test_rows_that_need_a_picture_or_a_sound_are_refused(tokenizer, column):
    rows = [
        {"prompt": "q", "output": "a", column: [], "video_title": "t"},
        {"prompt": "q", "output": "b", column: ["file"]},
        {"prompt": "<image>q", "output": "c", column: "file"},
    ]
    with pytest.raises(UserError, match=f"line 2: '{column}' holds images, audio or video"):
        data.corpus(rows, tokenizer)
    assert trained(rows, tokenizer, skip_bad_rows=True, response_column="output") == [["a</s>"], ["b</s>"]]


def test_a_context_is_not_left_out_unless_asked(llama):
    rows, tokenizer = (
        [{"question": "Who?", "context": "Ann came.", "answer": "Ann"}],
        data.tokenizer_in(llama),
    )
    with pytest.raises(UserError, match=r"--prompt-template '\{context\} \{question\}' to use both"):
        data.items(rows, tokenizer)
    with pytest.raises(UserError, match="to use both"):
        data.items(rows, tokenizer, response_column="answer")
    with pytest.raises(UserError, match="to use both"):
        prompts.from_python(rows[0], "The prompt", None)
    ((ids, _),) = data.items(rows, tokenizer, prompt_template="{context} {question}")
    assert "Ann came. Who?" in tokenizer.decode(ids)
    ((ids, _),) = data.items(rows, tokenizer, prompt_column="question")
    assert "came" not in tokenizer.decode(ids)
