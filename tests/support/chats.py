"""Chats with reasoning and tools, and a tokenizer in which any template's markers are tokens."""

import re

import tokenizers

from tests.support import data, models
from tpu_tune.data.chat.prompts import from_python
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization.tokenizer import Tokenizer

_MARKER = re.compile(r"<\|[^\s<>|']+\|?>|<[a-z_]+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]+\]")
_PROPERTIES = {
    "city": {"type": "string", "description": "Where", "enum": ["Bern", "Chur"]},
    "days": {"type": "array", "items": {"type": "integer"}},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Looks", "parameters": _PARAMETERS}}]
CALLS = [{"type": "function", "function": {"name": "sky", "arguments": {"city": "Bern"}}}]


def with_tools(reasoning_key=None):
    """A call, an answer to its result, and another answer. With a key, the first two have reasoning."""
    first, second = ({reasoning_key: text} if reasoning_key else {} for text in ("Look.", "Clear."))
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Warm?"},
        {"role": "assistant", "content": "", "tool_calls": CALLS, **first},
        {"role": "tool", "content": "31"},
        {"role": "assistant", "content": "Yes.", **second},
        *data.turns("Thanks", "Bye."),
    ]


def tokenizer_with(folder, template, ends=(), **prompting):
    """`ends` are the end tokens that the model's config lists beside </s>."""
    models.write_tokenizer(folder, template)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(sorted({*_MARKER.findall(template), *ends}))
    backend.save(str(folder / "tokenizer.json"))
    end_ids = [backend.token_to_id(end) for end in ends]
    return Tokenizer(folder, end_ids, backend.get_vocab_size(), Prompting(**prompting))


def trained_answers(tokenizer, messages, tools=None):
    """The trained texts of each example. Each must follow the ids of its prompt, and end at its one stop."""
    examples = data.items([{"messages": messages, "tools": tools}], tokenizer)
    answers = iter(index for index, message in enumerate(messages) if message["role"] == "assistant")
    stops = tokenizer.stop_ids
    for ids, labels in examples:
        trained = [label != -100 for label in labels] + [False]
        for at in range(1, len(ids)):
            if trained[at] and not trained[at - 1]:
                prompt = from_python({"messages": messages[: next(answers)], "tools": tools}, "", None)
                assert ids[:at] == tokenizer.encode_chat_prompt(prompt.asked)
            if trained[at]:
                assert (ids[at] in stops) == (not trained[at + 1])
    return [data.trained_runs(tokenizer, labels) for _, labels in examples]
