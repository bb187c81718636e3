"""Finds a chat template's markers: the tokens with which it opens and closes turns, tool calls and so on."""

import json
import re
from typing import NamedTuple

from tpu_tune.data.chat.template_style import PROBE
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.storage.folders import remembered

_LOOKS_LIKE_ONE = re.compile(r"<\|[^\s<>|]+\|?>|<[^\s<>|]+\|>|<\uff5c[^\s<>\uff5c]+\uff5c>|<[a-z]+_of_turn>")
"""Others, such as [INST] and <tool_call>, are plain text in many of the vocabularies that use them."""


class Markers(NamedTuple):
    ids: dict[str, int]
    """Those that are single tokens, less the one that starts every text."""
    turn_ends: list[int]
    """The ids of those that end an answer, which the model has to predict."""
    added_ids: list[int]
    """All the added tokens of the vocabulary. Reserved and unused ones are among them."""
    tokenizer_size: int


def in_vocabulary(tokenizer: Tokenizer) -> Markers:
    """It is cached, so that a run on cached data need not load the tokenizer."""

    def find() -> str:
        backend, text = tokenizer.backend, tokenizer.template + _samples(tokenizer)
        added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        ids = {token: number for token, number in added.items() if token.strip() and token in text}
        ids = {token: number for token, number in ids.items() if number not in tokenizer.start}
        turn_ends = [ids[token] for token in tokenizer.renderer.turn_ends if token in ids]
        size = max(backend.get_vocab().values()) + 1
        return json.dumps(Markers(dict(sorted(ids.items())), turn_ends, sorted(added.values()), size))

    return Markers(*json.loads(remembered(["markers", tokenizer.cache_key(for_chats=True)], find)))


def unknown_to(tokenizer: Tokenizer, earlier_template: str | None) -> list[str]:
    """The markers of turns, be they tokens or not, that no template of the model itself has.

    `earlier_template` is one that a run or an adapter has trained the model with.
    """
    known = [
        *tokenizer.own_templates,
        earlier_template or "",
        tokenizer.start_token or "",
        tokenizer.end_token,
    ]
    if tokenizer.prompting.chat_template in known:
        return []
    samples = _samples(tokenizer)
    tokens = [token for token in in_vocabulary(tokenizer).ids if token in samples and token[0] in "<["]
    markers = dict.fromkeys([*_LOOKS_LIKE_ONE.findall(samples), *tokens])
    system = tokenizer.prompting.system or ""
    return [marker for marker in markers if not any(marker in text for text in (*known, system))]


def _samples(tokenizer: Tokenizer) -> str:
    """Rendered chats, which also have the markers that the template puts together from parts."""
    renderer = tokenizer.renderer
    return PROBE.join([*(style.sample for style in renderer.styles), *renderer.channel_markers])
