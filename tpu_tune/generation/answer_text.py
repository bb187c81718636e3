"""The text of an answer as it grows: where a stop string ends it, and how much of it may be shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tpu_tune.generation.decoding import Sample

Decode = Callable[[Sequence[int], Sequence[int]], str]
"""The text that an answer's ids add to the last of a prompt's."""

_PROMPT_END = 32


@dataclass(frozen=True)
class AnswerText:
    decode: Decode
    decode_unfinished: Decode
    """Leaves out what later tokens may change, such as a channel's header."""
    stops: Sequence[str]

    def update(self, sample: Sample, new_tokens: int) -> None:
        """Ends `sample` if its `new_tokens` complete a stop string. A sample that has ended gets its text."""
        total = len(sample.token_ids)
        if self.stops and self._first_stop(self._text(sample, total)) is not None:
            counts = range(total - new_tokens + 1, total + 1)
            count = next(n for n in counts if self._first_stop(self._text(sample, n)) is not None)
            text = self._text(sample, count)
            sample.text, sample.finish_reason = text[: self._first_stop(text)], "stop"
            sample.has_stop_token &= count == total
            del sample.token_ids[count:], sample.logprobs[count:]
        elif sample.finish_reason:
            sample.text = self._text(sample, total)

    def settled(self, sample: Sample) -> str:
        """Its text, without an end that may yet be part of a character or of a stop string."""
        if sample.text is not None:
            return sample.text
        text = self._text(sample, len(sample.token_ids)).rstrip("\ufffd")
        starts = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(starts, default=0)]

    def _text(self, sample: Sample, tokens: int) -> str:
        is_whole = sample.finish_reason and tokens == len(sample.token_ids)
        decode = self.decode if is_whole else self.decode_unfinished
        return decode(sample.answer_ids[:tokens], sample.prompt[-_PROMPT_END:].tolist())

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.stops if stop in text), default=None)
