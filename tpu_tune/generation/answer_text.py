"""The text of an answer as it grows: where a stop string ends it, and how much of it may be shown."""

from collections.abc import Callable, Sequence

from tpu_tune.generation.decoding import Sample

Decode = Callable[[Sequence[int], Sequence[int]], str]
"""The text that an answer's ids add to the last of a prompt's."""

_PROMPT_END = 32


def text_of(sample: Sample, decode: Decode, tokens: int | None = None) -> str:
    return decode(sample.answer_ids[:tokens], sample.prompt[-_PROMPT_END:].tolist())


def finish_text(sample: Sample, new_tokens: int, decode: Decode, stops: Sequence[str]) -> None:
    """Ends `sample` if its `new_tokens` complete a stop string. A sample that has ended gets its text."""
    if not (stops or sample.finish_reason):
        return
    text = text_of(sample, decode)
    if any(stop in text for stop in stops):
        for count in range(len(sample.token_ids) - new_tokens + 1, len(sample.answer_ids) + 1):
            text = text_of(sample, decode, count)
            if found := [text.index(stop) for stop in stops if stop in text]:
                del sample.token_ids[count:], sample.logprobs[count:]
                text, sample.finish_reason, sample.has_stop_token = text[: min(found)], "stop", False
                break
    if sample.finish_reason:
        sample.text = text


def settled(text: str, stops: Sequence[str]) -> str:
    """`text` without an end that may yet change: a part of a character, or the start of a stop string."""
    text = text.rstrip("\ufffd")
    starts = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
    return text[: len(text) - max(starts, default=0)]
