"""Published chat templates, as TRL ships them, on a small tokenizer that has their markers."""

import datetime
import importlib.util
from pathlib import Path

import pytest
import transformers

from tests.support import chats, data
from tests.support.data import turns
from tpu_tune import UserError
from tpu_tune.data.chat import templates

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def published(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("ours", "theirs", "key", "variables"),
    [
        ("harmony", "gptoss", "thinking", {"reasoning_effort": "high"}),
        ("gemma4", "gemma4_v5", "reasoning_content", {}),
        ("gemma4", "gemma4_v5", "reasoning", {"enable_thinking": True}),
        ("gemma4", "gemma4_v10", "reasoning_content", {"empty_thought": True}),
    ],
)
def test_the_shipped_templates_give_the_originals_ids(tmp_path, ours, theirs, key, variables):
    chats.tokenizer_with(tmp_path, published(theirs))
    apply = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    chat = chats.with_tools(key)
    for first, tools in ((0, chats.TOOLS), (0, None), (1, None)):
        for end in range(2, len(chat) + 1):
            given = {
                "tools": tools,
                "add_generation_prompt": chat[end - 1]["role"] != "assistant",
                **variables,
            }
            expected = apply(chat[first:end], **given)["input_ids"]
            assert (
                apply(chat[first:end], chat_template=templates.shipped(ours), **given)["input_ids"]
                == expected
            )


@pytest.mark.parametrize(("ours", "theirs"), [("harmony", "gptoss"), ("gemma4", "gemma4_v5")])
def test_the_originals_train_what_the_shipped_templates_do(tmp_path, ours, theirs):
    today = str(datetime.date.today())
    original = chats.tokenizer_with(tmp_path, published(theirs), template_date=today)
    shipped = data.tokenizer_in(tmp_path, original.vocab, chat_template=templates.shipped(ours))
    for chat in (chats.with_tools(), chats.with_tools("reasoning")):
        expected = chats.trained_answers(shipped, chat, chats.TOOLS)
        assert chats.trained_answers(original, chat, chats.TOOLS) == expected


def test_the_large_gemma_4_refuses_reasoning_after_its_empty_thought(tmp_path):
    tokenizer = chats.tokenizer_with(tmp_path, published("gemma4_v10"))
    assert chats.trained_answers(tokenizer, turns("A?", "1", "B?", "2")) == [["1<turn|>"], ["2<turn|>"]]
    with pytest.raises(UserError, match="--chat-template gemma4"):
        chats.trained_answers(tokenizer, chats.with_tools("thinking"))


@pytest.mark.parametrize(
    ("name", "end", "last_end"),
    [
        ("deepseekv3_v3", DEEPSEEK_END, DEEPSEEK_END),
        ("phi3", "<|end|>", "<|end|>"),
        ("phi4", "<|im_end|>", "<|im_end|>"),
        ("olmo3_instruct", "<|im_end|>", "</s>"),
    ],
)
def test_a_plain_chat_is_one_example_with_the_templates_ids(tmp_path, name, end, last_end):
    ours, chat = chats.tokenizer_with(tmp_path, published(name), [end]), turns("A?", "1", "B?", "2")
    assert chats.trained_answers(ours, chat) == [["1" + end, "2" + last_end]]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert data.encode_chat(ours, chat)[0] == theirs.apply_chat_template(chat)["input_ids"]


def test_deepseek_gets_a_calls_arguments_as_text(tmp_path):
    tokenizer = chats.tokenizer_with(tmp_path, published("deepseekv3_v5"), [DEEPSEEK_END])
    ((call, *answers),) = chats.trained_answers(tokenizer, chats.with_tools())
    assert '>{"city": "Bern"}<' in call
    assert answers == ["Yes." + DEEPSEEK_END, "Bye." + DEEPSEEK_END]


def test_mistral_gets_reasoning_as_a_part_of_the_content(tmp_path):
    tokenizer = chats.tokenizer_with(tmp_path, published("mistral_medium_3_5"))
    call = '[THINK]Look.[/THINK][TOOL_CALLS]sky[ARGS]{"city": "Bern"}</s>'
    trained = chats.trained_answers(tokenizer, chats.with_tools("thinking"), chats.TOOLS)
    assert trained == [[call, "[THINK]Clear.[/THINK]Yes.</s>", "Bye.</s>"]]
