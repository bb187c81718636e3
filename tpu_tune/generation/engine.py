"""From prompts to their completions, within the model's positions and the devices' memory."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from tpu_tune.config.settings import SamplingSettings
from tpu_tune.console.display import byte_size, say, warn
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.prompts import Prompt
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.generation import decoding
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.weight import Params
from tpu_tune.sharding.devices import host_memory

_DEFAULTS = SamplingSettings()
_CHARACTERS_IN_A_TOKEN = 32
"""Far above any text's mean. A prompt that is too long even at this rate is refused without its tokens."""


class Generation:
    """Making one checks all that could be refused. It needs only the weights' shapes and shardings."""

    def __init__(
        self,
        config: ModelConfig,
        execution: Execution,
        weights: Mapping[str, Any],
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        sampling: SamplingSettings,
        max_length: int | None = None,
    ) -> None:
        """`max_length` limits a prompt and its completion together, in place of `max_new_tokens`."""
        self._config, self._execution, self._tokenizer, self._prompts = config, execution, tokenizer, prompts
        if sampling.max_new_tokens > max(config.max_positions, _DEFAULTS.max_new_tokens):
            raise UserError(
                f"--max-new-tokens {sampling.max_new_tokens} is more than the model's "
                f"{config.max_positions:,} positions, which have to hold the prompt too. Lower it."
            )
        as_chats = _as_chats(prompts, sampling)
        self._ids = [self._encoded(prompt, as_chats) for prompt in prompts]
        self._max_length = max_length
        if max_length:
            sampling = dataclasses.replace(sampling, max_new_tokens=self._room_within(max_length))
        self._sampling = self._fitted(
            sampling, _device_bytes(execution.mesh) - _bytes_on_each_device(weights)
        )

    def run(
        self, params: Params, stop_ids: Sequence[int] | None = None, with_prompts: bool = False
    ) -> list[str]:
        """By default, completions stop at the model's own end tokens, and come without their prompts."""
        tokenizer = self._tokenizer
        stop_ids = tokenizer.stop_ids if stop_ids is None else stop_ids
        new = decoding.complete(self._config, self._execution, params, self._ids, stop_ids, self._sampling)
        if self._max_length:
            new = [tokens[: self._max_length - len(ids)] for tokens, ids in zip(new, self._ids, strict=True)]
        self._tell_of_cuts(new)
        is_verbatim = with_prompts or self._sampling.chat is False
        decode = tokenizer.decode if is_verbatim else tokenizer.decode_answer
        texts = [decode(tokens, after) for tokens, after in zip(new, self._ids, strict=True)]
        if with_prompts:
            prompts = (
                ids[len(tokenizer.start) :] if ids[:1] == tokenizer.start else ids for ids in self._ids
            )
            texts = [tokenizer.decode(prompt) + text for prompt, text in zip(prompts, texts, strict=True)]
        return texts

    def _room_within(self, max_length: int) -> int:
        """The new tokens of the shortest prompt."""
        for prompt, ids in zip(self._prompts, self._ids, strict=True):
            if len(ids) >= max_length:
                raise UserError(
                    f"{prompt.place} has {len(ids):,} tokens, and max_length={max_length} counts them too. "
                    "Raise it, or give max_new_tokens instead."
                )
        return max_length - min(map(len, self._ids), default=0)

    def _encoded(self, prompt: Prompt, as_chat: bool | None) -> list[int]:
        asked, positions = prompt.asked, self._config.max_positions
        no_room = f"which leave no room for an answer in the model's {positions:,} positions. Shorten it."
        texts = (
            [message["content"] for message in asked.messages] if isinstance(asked, Chat) else [str(asked)]
        )
        characters = sum(map(len, texts))
        if characters > positions * _CHARACTERS_IN_A_TOKEN:
            raise UserError(f"{prompt.place} has {characters:,} characters, {no_room}")
        self._tokenizer.encode("a")  # A missing or damaged one is no fault of this prompt.
        try:
            if isinstance(asked, Chat):
                ids = self._tokenizer.encode_chat_prompt(asked)
            else:
                ids = self._tokenizer.encode_prompt(asked, as_chat)
        except UserError as error:
            raise UserError(f"{prompt.place}: {error}") if len(self._prompts) > 1 else error from None
        if len(ids) >= positions:
            raise UserError(f"{prompt.place} has {len(ids):,} tokens, {no_room}")
        return ids

    def _fitted(self, sampling: SamplingSettings, free: int) -> SamplingSettings:
        """The default batch shrinks until its cache fits. One that was asked for is refused."""
        fitted = sampling
        while self._ids and self._needed(fitted) > free:
            rows = decoding.rows_at_once(len(self._ids), fitted)
            if rows == 1:
                longest = max(map(len, self._ids))
                raise UserError(
                    f"A prompt of {longest:,} tokens with --max-new-tokens {sampling.max_new_tokens} "
                    f"{_shortfall(self._needed(fitted), free)} Shorten the prompt, lower --max-new-tokens, "
                    "or use more devices."
                )
            fitted = dataclasses.replace(fitted, batch_size=rows // 2)
        if fitted == sampling:
            return sampling
        if sampling.batch_size != _DEFAULTS.batch_size:
            raise UserError(
                f"--batch-size {sampling.batch_size} {_shortfall(self._needed(sampling), free)} "
                f"Give --batch-size {fitted.batch_size}, or lower --max-new-tokens."
            )
        say(f"Completing {fitted.batch_size} prompt(s) at a time, since the cache of more would not fit.")
        return fitted

    def _needed(self, sampling: SamplingSettings) -> int:
        """Bytes on each device, for the batch with the largest cache."""
        lengths, rows = sorted(map(len, self._ids)), decoding.rows_at_once(len(self._ids), sampling)
        slots = max(
            decoding.cache_slots(self._config, lengths[first : first + rows], sampling)
            for first in range(0, len(lengths), rows)
        )
        return decoding.working_bytes(self._config, self._execution, rows, slots)

    def _tell_of_cuts(self, new: Sequence[Sequence[int]]) -> None:
        """A limit that the user has set needs no telling."""
        positions, limit = self._config.max_positions, self._sampling.max_new_tokens
        at_the_end, at_the_limit = [], 0
        for prompt, ids, tokens in zip(self._prompts, self._ids, new, strict=True):
            if len(tokens) == limit:
                at_the_limit += 1
            elif len(ids) + len(tokens) == positions:
                at_the_end.append(prompt.place)
        if at_the_end:
            first = f" The first is for {at_the_end[0]}." if len(new) > 1 else ""
            warn(f"{len(at_the_end):,} answer(s) were cut off at the model's {positions:,} positions.{first}")
        if at_the_limit and limit == _DEFAULTS.max_new_tokens and not self._max_length:
            say(f"{at_the_limit:,} answer(s) were cut off at {limit} tokens. --max-new-tokens allows more.")


def _as_chats(prompts: Sequence[Prompt], sampling: SamplingSettings) -> bool | None:
    """Among chats, a lone question is one too, as it is in training."""
    chat = next((prompt for prompt in prompts if isinstance(prompt.asked, Chat)), None)
    if chat and sampling.chat is False:
        raise UserError(
            f"{chat.place} has messages, a system message, a history or tools, which need the chat template. "
            "Drop --no-chat."
        )
    return True if chat else sampling.chat


def _shortfall(needed: int, free: int) -> str:
    return (
        f"needs {byte_size(needed)} on each device for its KV cache, and the weights leave "
        f"{byte_size(max(free, 0))}."
    )


def _bytes_on_each_device(weights: Mapping[str, Any]) -> int:
    return sum(
        math.prod(weight.sharding.shard_shape(weight.shape)) * jax.dtypes.itemsize_bits(weight.dtype) // 8
        for weight in weights.values()
    )


def _device_bytes(mesh: Mesh) -> int:
    """CPU devices share the host's memory."""
    devices = mesh.local_devices
    return (devices[0].memory_stats() or {}).get("bytes_limit", host_memory() // len(devices))
