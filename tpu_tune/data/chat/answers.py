"""Turns a chat into the texts to train on, and finds the answers in them.

An answer is what the template writes for it while it is the last message, up to a token that stops
generation. So it cannot hold a later turn. It is trained after the prompt that it would get at inference.
With most templates the whole chat begins with each such prompt and answer, and is the one example. Where a
template rewrites earlier turns as the chat grows, an answer that no longer fits gets an example of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.rendering import CHAT_LIMIT, Renderer
from tpu_tune.data.chat.template_style import PROBE, PROBE_ANSWER, Style, closes_thought, continued
from tpu_tune.errors import UserError

SECOND_THOUGHT = (
    "The chat template writes an empty thought where this chat has one of its own. Give the thought as the "
    "answer's 'reasoning_content', and if the template turns thinking off, give as --chat-template a copy "
    "that starts with {% set enable_thinking = true %}."
)
_EXAMPLES_LIMIT = 20 * CHAT_LIMIT
"""Characters in all the examples of one chat."""


class Answer(NamedTuple):
    message: int
    """Its index in the chat."""
    start: int
    end: int
    """The trained characters, up to and including the end token."""
    opening: str
    """What a prompt for it may end with, after what the template writes."""


@dataclass
class Rendered:
    text: str
    answers: list[Answer] = field(default_factory=list)


class _Turn(NamedTuple):
    """An answer as the last message. The four texts follow one another."""

    message: int
    prompt: str
    opening: str
    trained: str
    rest: str | None
    """None if the template wrote no token that stops generation."""


def examples(renderer: Renderer, chat: Chat) -> list[Rendered]:
    """Together they train each answer of the guarded `chat` once."""
    if chat.messages[0]["role"] == "assistant":
        raise UserError("The chat starts with an answer. Put a user message before it.")
    style = renderer.style(chat)
    whole = renderer.render(chat.messages, chat.tools)
    found = [Rendered(whole)]
    for turn in _turns_backwards(renderer, chat, whole):
        example = found[-1]
        if answer := _place(turn, example.text, style, is_last=not example.answers):
            example.answers.insert(0, answer)
            continue
        found.append(_alone(turn, style))
        if sum(len(example.text) for example in found) > _EXAMPLES_LIMIT:
            raise UserError(
                "The chat template rewrites earlier turns, so this chat becomes many examples, which are "
                f"over the limit of {_EXAMPLES_LIMIT:,} characters together. Split it."
            )
    return [example for example in reversed(found) if example.answers]


def prompt(renderer: Renderer, chat: Chat) -> Rendered:
    """The prompt for the next answer, with the earlier answers that its example would train too."""
    found = Rendered(renderer.render(chat.messages, chat.tools, open_answer=True))
    for turn in _turns_backwards(renderer, chat, None):
        if not (answer := _place(turn, found.text, renderer.style(chat), is_last=False)):
            break
        found.answers.insert(0, answer)
    return found


def _turns_backwards(renderer: Renderer, chat: Chat, whole: str | None) -> Iterator[_Turn]:
    last = len(chat.messages) - 1
    for index in range(last, 0, -1):
        if chat.messages[index]["role"] == "assistant" and index not in chat.untrained:
            so_far = Chat(chat.messages[: index + 1], chat.tools)
            text = whole if whole and index == last else renderer.render(so_far.messages, chat.tools)
            yield _last_turn(renderer, so_far, text)


def _last_turn(renderer: Renderer, chat: Chat, text: str) -> _Turn:
    """`text` is the rendered `chat`, which ends with an answer."""
    style, index = renderer.style(chat), len(chat.messages) - 1
    asked = renderer.render(chat.messages[:index], chat.tools, open_answer=True)
    written = text[len(asked) :] if text.startswith(asked) else _written_after(asked, renderer, chat, text)
    opening = style.opening if written.startswith(style.opening) else ""
    written = written.removeprefix(opening)
    thought, closing, _ = chat.messages[-1]["content"].rpartition("</think>")
    if closing and closing not in opening + written:  # The template was made for history alone.
        written = thought + closing + written

    ends = [stop.end() for stop in style.stops.finditer(written)]
    if len(ends) > 1:  # Those in what the template adds to the end of a chat are not the answer's.
        after_answer = _with_probe(renderer, chat).partition(PROBE)[2]
        footer = style.stops.split(after_answer, maxsplit=1)[-1]
        ends = [stop.end() for stop in style.stops.finditer(written.removesuffix(footer))] or ends
    if not ends:
        return _Turn(index, asked, opening, written, None)
    return _Turn(index, asked, opening, written[: ends[-1]], written[ends[-1] :])


def _written_after(asked: str, renderer: Renderer, chat: Chat, text: str) -> str:
    """The last answer, where the template writes something else before it than the prompt `asked`."""
    before, probe, _ = _with_probe(renderer, chat).partition(PROBE)
    before = before.removesuffix(renderer.style(chat).lead)
    if probe and text.startswith(before):
        return continued(asked, text[len(before) :], chat.messages[-1])
    if closes_thought(asked):
        raise UserError(SECOND_THOUGHT)
    raise UserError(
        "The chat template writes an answer so unlike its prompt that the answer cannot be found. Give "
        "another --chat-template, or the rows as input_ids and labels."
    )


def _with_probe(renderer: Renderer, chat: Chat) -> str:
    """The chat with a known text in place of its last answer."""
    return renderer.render([*chat.messages[:-1], PROBE_ANSWER], chat.tools)


def _place(turn: _Turn, text: str, style: Style, is_last: bool) -> Answer | None:
    """Where `text` has the answer after its prompt, if it does. `is_last` says that it trains none later."""
    for before, opening in _contexts(turn, style, is_last):
        if not text.startswith(before + turn.trained):
            continue
        end = len(before) + len(turn.trained)
        if turn.rest is not None:
            return Answer(turn.message, len(before), end, opening)
        # Some models stop with the marker that opens the next turn.
        end = len(text) - len(text[end:].lstrip())
        if stop := style.stops.match(text, end):
            return Answer(turn.message, len(before), stop.end(), opening)
    return None


def _contexts(turn: _Turn, style: Style, is_last: bool) -> Iterator[tuple[str, str]]:
    """The texts that may stand before an answer, each with the opening that its prompt may have."""
    exact = turn.prompt + turn.opening
    yield exact, turn.opening

    # An answer may go without the empty thought that only a last one gets, if its prompt stays whole.
    if not style.empty_thoughts or "</think>" in turn.trained:
        return
    as_last, as_earlier = style.empty_thoughts
    if not exact.endswith(as_last):
        return
    earlier = exact.removesuffix(as_last) + as_earlier
    if earlier.startswith(turn.prompt):
        yield earlier, "" if is_last else turn.opening


def _alone(turn: _Turn, style: Style) -> Rendered:
    before = turn.prompt + turn.opening
    trained = turn.trained + (style.stop if turn.rest is None else "")
    answer = Answer(turn.message, len(before), len(before) + len(trained), turn.opening)
    return Rendered(before + trained + (turn.rest or ""), [answer])
