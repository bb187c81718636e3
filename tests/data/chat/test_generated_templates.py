"""What holds for every template: they are put together at random from the traits of published ones.

Each message has a word of its own, so the tokens show whose text is trained without any look at the template.
"""

import dataclasses
import itertools
import random
import re

import pytest
import tokenizers
import transformers

from tests.support import data, models
from tests.support.cases import slow
from tests.support.data import trained_runs
from tpu_tune import UserError
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization.tokenizer import Tokenizer

TRAITS = {
    "header": ["'<turn>' ~ {0} ~ '\\n'", "'<turn>' ~ {0} ~ '\\n\\n'", "'### ' ~ {0} ~ ': '"],
    "end": ["one", "two markers", "differs at last", "the next header", "none", "also after the chat"],
    "system": ["a turn", "a default turn", "in the first question", "in the last question", "refused"],
    "tools": ["first", "required", "at the last question"],
    "reasoning": [
        "as written",
        "empty in each answer",
        "empty in the last answer",
        "opened by the prompt",
        "closed by the prompt",
        "dropped",
    ],
    "has_prompt": [True, True, True, False],
    "trims": [True, False],
    "alternates": [True, False],
}
TOOLS = [{"type": "function", "function": {"name": "TOOLS", "parameters": {"type": "object"}}}]
NOISE = ["", "", "", " é", "\n", "\n\n", " 漢 ", "</s>", "<turn>user\n", "<end>", "{{ x }}", " I think"]
MARKERS = ["<think>", "</think>", "<part>", "<user>"]


def template_with(header, end, system, tools, reasoning, has_prompt, trims, alternates):
    def when(condition, text):
        return text if condition else ""

    asked = "m.role == 'user' and loop.index0 == n.asked"
    answer_end = {
        "one": "'<end>\\n'",
        "two markers": "'<part></s>\\n'",
        "differs at last": "'</s>' if loop.last else '<end>'",
        "the next header": "''",
        "none": "'\\n'",
        "also after the chat": "'<end>\\n'",
    }[end]
    answer = {
        "as written": "text",
        "empty in each answer": "('' if '</think>' in text else '<think></think>') ~ text",
        "empty in the last answer": "plain if loop.index0 < n.asked else text if '</think>' in text "
        "else ('<think>\\n\\n</think>\\n\\n' if loop.last else '') ~ text",
        "opened by the prompt": "plain",
        "closed by the prompt": "text",
        "dropped": "plain",
    }[reasoning]
    prompt_end = {"opened by the prompt": "<think>\n", "closed by the prompt": "<think></think>"}
    parts = [
        "{{ bos_token }}{% set n = namespace(asked=0, turns=0) %}",
        "{% set rules = messages[0].content if messages[0].role == 'system' else '' %}",
        "{% set talk = messages[1:] if rules else messages %}",
        "{% for m in talk %}{% if m.role == 'user' %}{% set n.asked = loop.index0 %}{% endif %}{% endfor %}",
        when(system == "refused", "{{ raise_exception('No system role') if rules }}"),
        when(system == "a turn", f"{{{{ {header.format(repr('system'))} ~ rules ~ '<end>' if rules }}}}"),
        when(system == "a default turn", "{{ '<turn>system ' ~ (rules or 'Be kind.') ~ '<end>' }}"),
        when(tools == "first", "{{ tools | tojson if tools }}"),
        when(tools == "required", "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"),
        "{% for m in talk %}",
        when(
            alternates,
            "{% if m.role != 'tool' and not m.tool_calls %}{% set n.turns = n.turns + 1 %}"
            "{{ raise_exception('Out of turn') if (m.role == 'user') != (n.turns is odd) }}{% endif %}",
        ),
        f"{{% set text = m.content{when(trims, ' | trim')} %}}",
        "{% set plain = text.split('</think>')[-1] %}",
        when(end == "the next header", "{{ '<user>' if m.role != 'assistant' }}"),
        when(tools == "at the last question", f"{{{{ tools | tojson if tools and {asked} }}}}"),
        f"{{{{ {header.format('m.role')} }}}}",
        when(system == "in the first question", "{{ rules if loop.first }}"),
        when(system == "in the last question", "{{ rules if m.role == 'user' and loop.last }}"),
        f"{{% if m.role == 'assistant' %}}{{{{ {answer} }}}}",
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}",
        f"{{{{ {answer_end} }}}}",
        "{% else %}{{ text ~ '<end>\\n' }}{% endif %}{% endfor %}",
        when(end == "also after the chat", "{{ '</s>' if not add_generation_prompt }}"),
        when(
            has_prompt,
            f"{{{{ {header.format(repr('assistant'))} ~ {prompt_end.get(reasoning, '')!r} "
            "if add_generation_prompt }}",
        ),
    ]
    return "".join(parts)


def random_chat(dice):
    numbers = itertools.count()
    has_system, has_tools, has_reasoning = (dice.random() < 0.35 for _ in range(3))

    def said(role):
        content = f"{dice.choice(NOISE)}{role.upper()}{next(numbers)}_{dice.choice(NOISE)}"
        if role == "assistant" and has_reasoning and dice.random() < 0.7:
            content = f"<think>THOUGHT{next(numbers)}_</think>{content}"
        return {"role": role, "content": content}

    messages = [said("system")] if has_system else []
    for _ in range(dice.randint(1, 3)):
        messages.append(said("user"))
        if has_tools and dice.random() < 0.6:
            call = {"type": "function", "function": {"name": f"CALL{next(numbers)}_", "arguments": {}}}
            messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, said("tool")]
        messages.append(said("assistant"))
    return Chat(messages, TOOLS if has_tools else None)


def words(value):
    return re.findall(r"(?:SYSTEM|USER|TOOL|ASSISTANT|THOUGHT|CALL)\d+_|TOOLS", str(value))


def stated_refusal(traits, chat):
    """The words of the refusal that this template may give this chat, if any."""
    roles = {message["role"] for message in chat.messages}
    if traits["system"] == "refused" and "system" in roles:
        return "No system role"
    if traits["system"] == "in the last question" and {"system", "tool"} <= roles:
        return "leave out this chat's system messages"  # From the prompt after a tool's result.
    if traits["reasoning"] == "closed by the prompt" and traits["has_prompt"] and "THOUGHT" in str(chat):
        return "empty reasoning block where this chat has reasoning"
    return None


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """Its folder, and the tokenizer as transformers loads it."""
    folder = models.write_tokenizer(tmp_path_factory.mktemp("tokenizer"), None)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(MARKERS)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.save(str(folder / "tokenizer.json"))
    return folder, transformers.AutoTokenizer.from_pretrained(folder)


def tokenizer_for(loaded, traits):
    folder, theirs = loaded
    ends = [theirs.convert_tokens_to_ids("<user>")] if traits["end"] == "the next header" else []
    prompting = Prompting(chat_template=template_with(**traits))
    tokenizer = Tokenizer(folder, ends, len(theirs), prompting)
    tokenizer._inner = theirs  # Loading takes longer than all the rest.
    return tokenizer


def check(loaded, traits, chat):
    ours = tokenizer_for(loaded, traits)
    corpus = data.corpus([{"messages": chat.messages, "tools": chat.tools}], ours)
    (source,) = corpus.sources
    examples = [tuple(array.tolist() for array in source[i]) for i in range(len(source))]
    answers = [index for index, m in enumerate(chat.messages) if m["role"] == "assistant"]

    # Each answer is trained once, whole, and nothing of another turn is.
    runs = [run for _, labels in examples for run in trained_runs(ours, labels)]
    assert [words(run) for run in runs] == [words(chat.messages[index]) for index in answers]
    for run, index in zip(runs, answers, strict=True):
        own = chat.messages[index]["content"]
        for header in map("".join, itertools.product(("<turn>", "### "), ("system", "user", "tool"))):
            assert run.count(header) == own.count(header)

    # It trains one token that stops generation, as its last.
    stops = set(ours.stop_ids)
    spans = [(ids, span) for ids, labels in examples for span in trained_spans(labels)]
    for ids, span in spans:
        assert [at for at in span if ids[at] in stops] == [span[-1]]

    # Each reasoning block is opened once and closed once, with its tags as tokens.
    opens, closes = loaded[1].convert_tokens_to_ids(["<think>", "</think>"])
    for ids, _ in examples:
        tags = [token for token in ids if token in (opens, closes)]
        assert tags == [opens, closes] * ours.decode(ids).count("</think>")

    # The prompt at inference comes before it. Only an earlier answer may lack the opening that a run adds.
    ours.prompting = dataclasses.replace(ours.prompting, answer_opening=corpus.answer_opening)
    for index, (ids, span) in zip(answers, spans, strict=True):
        asked = Chat(chat.messages[:index], chat.tools)
        prompt = ours.encode_chat_prompt(asked)
        is_last = index == answers[-1]
        if is_last and corpus.answer_opening:
            assert ids[: span[0]] == prompt
        before, text = ours.decode(ids[: span[0]]), ours.decode(prompt)
        required = text if is_last else text.removesuffix(corpus.answer_opening or "")
        assert before.startswith(required)
        assert ids[: len(prompt)] == prompt or before != text
        assert words(before) == words(text)
        exported = loaded[1].apply_chat_template(
            asked.messages,
            tools=asked.tools or [],
            chat_template=ours.template,
            add_generation_prompt=True,
            tokenize=False,
        )
        assert exported == text


def trained_spans(labels):
    runs = itertools.groupby(range(len(labels)), lambda at: labels[at] != -100)
    return [list(span) for is_trained, span in runs if is_trained]


@pytest.mark.parametrize(
    ("seed", "count"),
    [(0, 30), slow(1, 150), pytest.param(2, 1500, marks=[pytest.mark.slow, pytest.mark.long])],
)
def test_only_answers_are_trained_each_after_its_prompt_and_up_to_a_stop(loaded, seed, count):
    dice, accepted = random.Random(seed), 0
    for _ in range(count):
        traits = {name: dice.choice(choices) for name, choices in TRAITS.items()}
        chat = random_chat(dice)
        print(traits, chat)  # pytest shows it after a failure.
        if refusal := stated_refusal(traits, chat):
            with pytest.raises(UserError, match=refusal):
                check(loaded, traits, chat)
        else:
            check(loaded, traits, chat)
            accepted += 1
    assert accepted >= 0.75 * count
