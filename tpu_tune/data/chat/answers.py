"""Loss masking for chats: renders a chat into training texts, and finds the assistant's answers in them.

An answer is what the template writes for an assistant message while that is the last one, up to a stop token.
So it cannot include a later turn. It is trained after the prompt that it would get at inference.

With most templates the whole chat begins with each such prompt and answer, and is the only example. Where a
template rewrites earlier turns as the chat grows, an answer that no longer matches gets its own example.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.rendering import CHAT_LIMIT, ChatRenderer
from tpu_tune.data.chat.template_style import (
    PROBE,
    PROBE_ANSWER,
    TemplateStyle,
    adapted_to_prompt,
    closes_reasoning,
)
from tpu_tune.errors import UserError

REASONING_CONFLICT = (
    "The chat template writes an empty reasoning block where this chat has reasoning of its own. Give that "
    "as the answer's 'reasoning_content', and if the template turns thinking off, give as --chat-template a "
    "copy that starts with {% set enable_thinking = true %}. For Gemma 4, --chat-template gemma4 trains it "
    "too, and for Qwen3.5, --chat-template qwen3_5."
)
_EXAMPLES_LIMIT = 20 * CHAT_LIMIT
"""The most characters in all the examples of one chat."""


class AnswerSpan(NamedTuple):
    """Where an assistant message is in a rendered chat."""

    message: int
    """Its index in the chat."""
    start: int
    end: int
    """The trained characters, up to and including the end token."""
    opening: str
    """Untrained text between the generation prompt and the answer, such as an empty reasoning block."""


@dataclass
class RenderedChat:
    text: str
    answers: list[AnswerSpan] = field(default_factory=list)


class _AnswerTurn(NamedTuple):
    """A rendered chat that ends with an answer, split into `prompt + opening + trained + rest`."""

    message: int
    prompt: str
    opening: str
    trained: str
    rest: str | None
    """What follows the stop token. None if the template wrote no stop token."""


def examples(renderer: ChatRenderer, chat: Chat) -> list[RenderedChat]:
    """The training texts of an escaped `chat`. Together they train each answer once."""
    if chat.messages[0]["role"] == "assistant":
        raise UserError("The chat starts with an answer. Put a user message before it.")
    style = renderer.style(chat)
    whole = renderer.render(chat.messages, chat.tools)
    found = [RenderedChat(whole)]
    for turn in _turns_backwards(renderer, chat, whole):
        example = found[-1]
        if answer := _locate(turn, example.text, style, is_last=not example.answers):
            example.answers.insert(0, answer)
            continue
        found.append(_own_example(turn, style))
        if sum(len(example.text) for example in found) > _EXAMPLES_LIMIT:
            raise UserError(
                "The chat template rewrites earlier turns, so this chat becomes many examples, which are "
                f"over the limit of {_EXAMPLES_LIMIT:,} characters together. Split it."
            )
    return [example for example in reversed(found) if example.answers]


def prompt(renderer: ChatRenderer, chat: Chat) -> RenderedChat:
    """The generation prompt for the next answer, with the earlier answers that training would find in it."""
    found = RenderedChat(renderer.render(chat.messages, chat.tools, add_generation_prompt=True))
    for turn in _turns_backwards(renderer, chat, None):
        answer = _locate(turn, found.text, renderer.style(chat), is_last=False)
        if not answer:
            break
        found.answers.insert(0, answer)
    return found


def _turns_backwards(renderer: ChatRenderer, chat: Chat, whole: str | None) -> Iterator[_AnswerTurn]:
    """Each trained answer as the end of a chat, last first. `whole` is the rendered `chat`, if known."""
    last = len(chat.messages) - 1
    for index in range(last, 0, -1):
        if chat.messages[index]["role"] == "assistant" and index not in chat.untrained:
            so_far = Chat(chat.messages[: index + 1], chat.tools)
            text = whole if whole and index == last else renderer.render(so_far.messages, chat.tools)
            yield _split_last_turn(renderer, so_far, text)


def _split_last_turn(renderer: ChatRenderer, chat: Chat, text: str) -> _AnswerTurn:
    """Splits `text`, which is the rendered `chat`, around the answer that it ends with."""
    style, index = renderer.style(chat), len(chat.messages) - 1
    prompt_text = renderer.render(chat.messages[:index], chat.tools, add_generation_prompt=True)
    if text.startswith(prompt_text):
        written = text.removeprefix(prompt_text)
    else:
        written = _written_after(prompt_text, renderer, chat, text)
    opening = style.opening if written.startswith(style.opening) else ""
    written = written.removeprefix(opening)
    reasoning, closing, _ = chat.messages[-1]["content"].rpartition("</think>")
    if closing and closing not in opening + written:  # The template strips reasoning, as for earlier turns.
        written = reasoning + closing + written

    ends = [stop.end() for stop in style.stops.finditer(written)]
    if len(ends) > 1:  # Stop tokens in the template's footer do not belong to the answer.
        after_answer = _with_probe(renderer, chat).partition(PROBE)[2]
        footer = style.stops.split(after_answer, maxsplit=1)[-1]
        ends = [stop.end() for stop in style.stops.finditer(written.removesuffix(footer))] or ends
    if not ends:
        return _AnswerTurn(index, prompt_text, opening, written, None)
    return _AnswerTurn(index, prompt_text, opening, written[: ends[-1]], written[ends[-1] :])


def _written_after(prompt_text: str, renderer: ChatRenderer, chat: Chat, text: str) -> str:
    """The last answer in `text`, for a template whose training text does not start with `prompt_text`."""
    before, probe, _ = _with_probe(renderer, chat).partition(PROBE)
    before = before.removesuffix(renderer.style(chat).lead)
    if probe and text.startswith(before):
        return adapted_to_prompt(prompt_text, text[len(before) :], chat.messages[-1])
    if closes_reasoning(prompt_text):
        raise UserError(REASONING_CONFLICT)
    raise UserError(
        "The chat template writes an answer so unlike its prompt that the answer cannot be found. Give "
        "another --chat-template, or the rows as input_ids and labels."
    )


def _with_probe(renderer: ChatRenderer, chat: Chat) -> str:
    """The chat with a known text in place of its last answer."""
    return renderer.render([*chat.messages[:-1], PROBE_ANSWER], chat.tools)


def _locate(turn: _AnswerTurn, text: str, style: TemplateStyle, is_last: bool) -> AnswerSpan | None:
    """Where `text` has the answer after its prompt, if it does. `is_last`: no later one is trained."""
    body = turn.trained
    if turn.rest is not None:  # Any stop token will do: Olmo 3 ends earlier answers with another.
        body = body[: list(style.stops.finditer(body))[-1].start()]
    for before, opening in _prefixes(turn, style, is_last):
        if not text.startswith(before + body):
            continue
        end = len(before) + len(body)
        if turn.rest is None:  # Some models stop with the marker that opens the next turn.
            end = len(text) - len(text[end:].lstrip())
        if stop := style.stops.match(text, end):
            return AnswerSpan(turn.message, len(before), stop.end(), opening)
    return None


def _prefixes(turn: _AnswerTurn, style: TemplateStyle, is_last: bool) -> Iterator[tuple[str, str]]:
    """The texts that may stand before an answer, each with the `opening` of its span."""
    exact = turn.prompt + turn.opening
    yield exact, turn.opening

    # Some templates give only the last answer an empty reasoning block. An earlier answer may go without it,
    # provided that it still follows its whole prompt.
    if not style.empty_reasoning or "</think>" in turn.trained:
        return
    as_last, as_earlier = style.empty_reasoning
    if not exact.endswith(as_last):
        return
    earlier = exact.removesuffix(as_last) + as_earlier
    if earlier.startswith(turn.prompt):
        yield earlier, "" if is_last else turn.opening


def _own_example(turn: _AnswerTurn, style: TemplateStyle) -> RenderedChat:
    """An example that trains this answer alone."""
    before = turn.prompt + turn.opening
    trained = turn.trained + (style.stop if turn.rest is None else "")
    answer = AnswerSpan(turn.message, len(before), len(before) + len(trained), turn.opening)
    return RenderedChat(before + trained + (turn.rest or ""), [answer])
