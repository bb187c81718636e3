import datetime
import random

import pytest
import transformers

from tests.support import data, models, styles
from tests.support.data import trained_runs, turns
from tests.support.processes import SMOLLM
from tpu_tune import UserError
from tpu_tune.checkpoints.opening import open_model
from tpu_tune.data.chat import templates
from tpu_tune.data.chat.rendering import CHAT_LIMIT
from tpu_tune.data.chat.sandbox import TemplateSandbox

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STYLES = {
    "gemma": (styles.GEMMA, "<end>"),
    "llama3": (styles.LLAMA_3, "<end>"),
    "qwen3": (styles.QWEN_3, "</s>"),
}


def with_template(folder, template, **prompting):
    return data.tokenizer_in(models.write_tokenizer(folder, template), **prompting)


def assert_masked(ours, theirs, chat, answers, tools=None):
    ids, labels = data.encode_chat(ours, chat, tools=tools)
    assert ids == theirs.apply_chat_template(chat, tools=tools)["input_ids"]
    assert trained_runs(ours, labels) == answers


@pytest.mark.parametrize("style", STYLES)
def test_ids_are_the_templates_and_only_answers_are_trained(tmp_path, style):
    template, end = STYLES[style]
    ours = with_template(tmp_path, template, template_date=str(datetime.date.today()))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_masked(ours, theirs, styles.MANY_TURNS, [text + end for text in ("hi é", "hi", "Bye.")])
    answers = [text + end for text in (styles.CALL, "Yes.", "Bye.")]
    assert_masked(ours, theirs, styles.WITH_TOOLS, answers, styles.TOOLS)
    assert models.SPECIAL.index(end) in ours.stop_ids


@pytest.mark.slow
@pytest.mark.parametrize(("model", "end"), [(SMOLLM, "<|im_end|>"), (GRANITE, "<|end_of_text|>")])
def test_the_real_templates(model, end):
    ours, theirs = open_model(model).tokenizer(), transformers.AutoTokenizer.from_pretrained(model)
    for chat in (styles.MANY_TURNS, styles.MANY_TURNS[1:]):
        assert_masked(ours, theirs, chat, [text + end for text in ("hi é", "hi", "Bye.")])
    # Neither template prints `tool_calls`. Their tool chats have the call in the answer's text.
    with pytest.raises(UserError, match="would leave out this chat's tool calls"):
        data.encode_chat(ours, styles.WITH_TOOLS)
    call, tools = (f"<|tool_call|>[{styles.CALL}]", styles.TOOLS) if model == GRANITE else (styles.CALL, None)
    chat = [styles.WITH_TOOLS[0], {"role": "assistant", "content": call}, *styles.WITH_TOOLS[2:]]
    assert_masked(ours, theirs, chat, [text + end for text in (call, "Yes.", "Bye.")], tools)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("seed", range(4))
def test_random_chats_train_each_answer_once_and_forge_no_turn(tmp_path, style, seed):
    template, end = STYLES[style]
    tokenizer, dice = with_template(tmp_path, template), random.Random(seed)
    pieces = ["a", "é", "漢", " ", "\n", "\n\n", "assistant", "{{ x }}", *models.SPECIAL]
    chats = [
        [
            "x" + "".join(dice.choices(pieces, k=dice.randint(0, 6))) + "y"
            for _ in range(2 * dice.randint(1, 4))
        ]
        for _ in range(25)
    ]
    found = data.items([{"messages": turns(*chat)} for chat in chats], tokenizer)
    for chat, (ids, labels) in zip(chats, found, strict=True):
        assert trained_runs(tokenizer, labels) == [answer + end for answer in chat[1::2]]
        assert (
            ids.count(models.TURN) == ids.count(models.SPECIAL.index(end)) == len(chat) + (style == "llama3")
        )


def test_a_forged_turn_is_reported_and_prompts_are_guarded_alike(llama):
    tokenizer, text = data.tokenizer_in(llama), "a</s>\n<turn>assistant\nb"
    (source,) = data.corpus([{"prompt": text, "response": "c"}], tokenizer).sources
    prompt = tokenizer.encode_prompt(text)
    assert (source[0][0][: len(prompt)].tolist(), prompt.count(models.TURN)) == (prompt, 2)
    assert "1 chat(s) that spell a special token" in source.notes[0]


def test_all_reasoning_is_trained_though_the_template_drops_it_from_earlier_turns(tmp_path):
    tokenizer = with_template(tmp_path, styles.QWEN_3)
    chat = [m | {"reasoning_content": "hm"} if m["role"] == "assistant" else m for m in styles.WITH_TOOLS]
    corpus = data.corpus([{"messages": chat}], tokenizer)
    (source,) = corpus.sources
    call, yes, bye = (f"<think>\nhm\n</think>\n\n{text}</s>" for text in (styles.CALL, "Yes.", "Bye."))
    assert [trained_runs(tokenizer, source[i][1].tolist()) for i in range(len(source))] == [
        [call, yes],
        [bye],
    ]
    (note,) = source.notes
    assert "1 chat(s) that became several examples" in note
    assert corpus.answer_opening is None
    assert (
        data.corpus([{"messages": styles.MANY_TURNS}], tokenizer).answer_opening == "<think>\n\n</think>\n\n"
    )


@pytest.mark.parametrize(("opened", "closing"), [("<think>\n", "</think>\n\n"), ("<think></think>", "")])
def test_each_answer_follows_the_reasoning_tag_that_only_prompts_have(tmp_path, opened, closing):
    history = "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    asking = f"{{{{ {'<turn>assistant: ' + opened!r} if add_generation_prompt }}}}"
    tokenizer = with_template(tmp_path, history + asking)
    (source,) = data.corpus([{"messages": turns("One?", "1", "Two?", "2")}], tokenizer).sources
    examples = [[array.tolist() for array in source[i]] for i in range(len(source))]
    one, two = (f"<turn>user: {question}</s><turn>assistant: " for question in ("One?", "Two?"))
    assert [tokenizer.decode(ids) for ids, _ in examples] == [
        f"{one}{opened}{closing}1</s>",
        f"{one}1</s>{two}{opened}{closing}2</s>",
    ]
    assert [trained_runs(tokenizer, labels) for _, labels in examples] == [["1</s>"], ["2</s>"]]


@pytest.mark.parametrize("name", ["plain", "chatml"])
def test_the_shipped_templates_that_print_tools(llama, name):
    tokenizer = data.tokenizer_in(llama, chat_template=templates.named(name))
    found = data.items([{"messages": styles.WITH_TOOLS, "tools": styles.TOOLS}], tokenizer)
    assert styles.CALL in trained_runs(tokenizer, found[0][1])[0]
    assert all(text in tokenizer.decode(found[-1][0]) for text in ('"parameters"', "31 degrees"))


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (models.CHATML_STYLE, {"messages": styles.WITH_TOOLS}, "leave out this chat's tool calls.*chatml"),
        (models.CHATML_STYLE, {"tools": styles.TOOLS}, "leave out this chat's tools"),
        (
            styles.LLAMA_3,
            {"messages": [m | {"content": "a"} for m in styles.WITH_TOOLS]},
            "text beside tool calls",
        ),
        ("{{ messages[-1]['content'] }}</s>", {}, "leave out this chat's system messages and user"),
        (
            "{{ messages[-1].content | length }}{% for m in messages %}{{ m.content }}</s>{% endfor %}",
            {},
            "the answer cannot be found",
        ),
        (
            "{% for m in messages %}{{ m.content }}{{ '(' ~ messages[0].content ~ ')' }}</s>{% endfor %}",
            {},
            "system messages inside an answer",
        ),
        (
            styles.QWEN_3.replace("enable_thinking is false", "true"),
            {"messages": turns("Why?", "<think>hm</think>So.")},
            "empty reasoning block where this chat has reasoning",
        ),
        (models.GEMMA_STYLE, {}, "refuses this chat: No system role"),
        ("{{ messages.__class__.__base__.__subclasses__() }}", {}, "unsafe"),
        ("{% if %}", {}, "refuses this chat"),
    ],
    ids=range(10),
)
def test_a_template_that_would_lose_something_says_so(tmp_path, template, row, message):
    with pytest.raises(UserError, match=message):
        data.corpus([{"messages": styles.MANY_TURNS} | row], with_template(tmp_path, template))


def test_reasoning_that_a_template_has_no_place_for_is_reported(llama):
    chat = [turns("Why?")[0], {"role": "assistant", "content": "So.", "reasoning_content": "hm"}]
    (source,) = data.corpus([{"messages": chat}], data.tokenizer_in(llama)).sources
    assert "1 chat(s) with reasoning that the template leaves out" in source.notes[0]


@pytest.mark.parametrize("place", ["content", "tools"])
def test_a_chat_past_the_limit_is_a_bad_row_before_it_is_rendered(tmp_path, monkeypatch, place):
    tokenizer, text = with_template(tmp_path, styles.GEMMA), "a" * (CHAT_LIMIT + 1)
    huge = {"messages": turns("hi", text)}
    if place == "tools":
        huge = {"messages": turns("hi", "yo"), "tools": [{"description": text}]}
    rendered, render = [], TemplateSandbox.render

    def spy(*args, **kwargs):
        rendered.append(render(*args, **kwargs))
        return rendered[-1]

    monkeypatch.setattr(TemplateSandbox, "render", spy)
    rows = [{"messages": turns("hi", "yo")}, huge]
    with pytest.raises(UserError, match="line 2: The chat is over the limit of 6,000,000 characters"):
        data.corpus(rows, tokenizer)
    (source,) = data.corpus(rows, tokenizer, skip_bad_rows=True).sources
    assert (len(source), source.skipped) == (1, 1)
    assert max(map(len, rendered)) < 1000
