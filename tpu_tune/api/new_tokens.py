"""Gives a run's model its new tokens: those of `--add-tokens`, and the chat markers that it never learnt."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tpu_tune.checkpoints.sources.tokenizer_source import TokenizerSource
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.checkpoints.token_tables import NewTokens
from tpu_tune.checkpoints.untrained_rows import untrained_markers
from tpu_tune.config.commands import InspectSettings
from tpu_tune.config.settings import JobSettings
from tpu_tune.console.display import printable, say, warn
from tpu_tune.data.batching.corpus import Corpus
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.readers.rows import listed
from tpu_tune.data.tokenization import added_tokens, markers
from tpu_tune.data.tokenization.markers import Markers
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight_table import EMBEDDINGS, head_path, saved_tables

_SCANNED_TOKENS = 2**24
"""At a time, of the data."""


class _Additions(NamedTuple):
    """The tokens that a new run asks of its tokenizer."""

    asked: list[str]
    """Those of --add-tokens."""
    unknown: list[str]
    """The markers of --chat-template that the model's own template lacks."""
    ids: dict[str, int]
    new: list[str]
    """Those of them all that the vocabulary lacks."""
    prompting: Prompting
    """That of the tokenizer which has them."""


def with_new_tokens(start: StoredModel, settings: JobSettings | InspectSettings) -> StoredModel:
    """The model that a new run trains: `start` with the chat settings and the tokens. It reads no weight."""
    stored = start.with_chat_settings(settings)
    if settings.add_tokens and not stored.source.has_tokenizer:
        raise UserError(f"--add-tokens needs a tokenizer, and {stored.source.name} has none. Add it.")
    if not ((settings.add_tokens or settings.chat_template) and stored.source.has_tokenizer):
        return stored
    tokenizer, vocab = stored.tokenizer(), stored.model_config.vocab
    added = _additions(tokenizer, stored.prompting, settings, start.prompting.chat_template)
    if not added:
        return stored

    # Rows that the table gains between the new ones belong to tokens that the model never had.
    pieces: dict[int, Sequence[int]] = dict.fromkeys(range(vocab, max(added.ids.values())), ())
    pieces |= {added.ids[token]: _pieces(tokenizer, token, vocab) for token in added.new}
    stored = _with_rows(dataclasses.replace(stored, prompting=added.prompting), added.ids.values(), pieces)
    _require_decodable(stored.tokenizer(), added)
    _announce(added, vocab, stored.model_config.vocab)
    return stored


def tokenizer_with_new_tokens(source: TokenizerSource, settings: InspectSettings) -> Tokenizer:
    """The tokenizer that `with_new_tokens` would give the model, if that could be tuned."""
    tokenizer = source.tokenizer(Prompting().with_settings(settings))
    added = _additions(tokenizer, tokenizer.prompting, settings, earlier_template=None)
    if not added:
        return tokenizer
    grown = source.tokenizer(added.prompting, max(source.vocab, max(added.ids.values()) + 1))
    _require_decodable(grown, added)
    _announce(added, source.vocab, grown.vocab)
    return grown


def _additions(
    tokenizer: Tokenizer,
    prompting: Prompting,
    settings: JobSettings | InspectSettings,
    earlier_template: str | None,
) -> _Additions | None:
    asked, unknown = list(settings.add_tokens or ()), []
    if settings.chat_template and settings.train_markers is not False:
        unknown = markers.unknown_to(tokenizer, earlier_template)
    if not (asked or unknown):
        return None
    if reserved := {tokenizer.start_token, tokenizer.end_token} & set(asked):
        raise UserError(f"--add-tokens has {min(map(str, reserved))}, which starts or ends texts. Drop it.")
    backend = tokenizer.backend
    ids = added_tokens.numbered(backend, dict.fromkeys([*asked, *unknown]))
    new = [token for token, n in ids.items() if n >= tokenizer.vocab or backend.token_to_id(token) is None]
    entries = {entry["content"]: entry for entry in prompting.added_tokens or []}
    matched = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token, token_id in ids.items():
        if token not in entries and (token in asked or token not in matched):
            entries[token] = added_tokens.entry(token, token_id, is_special=token in unknown)
    prompting = dataclasses.replace(prompting, added_tokens=list(entries.values()) or None)
    return _Additions(asked, unknown, ids, new, prompting)


def with_tokens_of(tuned: StoredModel, start: StoredModel) -> StoredModel:
    """`start`, with the rows that a run on it began with for the tokens that it added to make `tuned`."""
    tokenizer, vocab = start.tokenizer, start.model_config.vocab
    pieces: dict[int, Sequence[int]] = dict.fromkeys(range(vocab, tuned.model_config.vocab), ())
    for token in tuned.prompting.added_tokens or []:
        if token["id"] >= vocab or tokenizer().backend.token_to_id(token["content"]) is None:
            pieces[token["id"]] = _pieces(tokenizer(), token["content"], vocab)
    return _with_rows(start, (), pieces) if pieces else start


def doubtful_markers(stored: StoredModel, trained: ModelConfig, corpus: Corpus) -> Markers | None:
    """Those whose pretrained rows a run with the config `trained` would rely on. It reads no weight."""
    trains_all_rows = not trained.lora or {EMBEDDINGS, head_path(trained)} <= set(saved_tables(trained))
    if trains_all_rows or not corpus.is_chat:
        return None
    found, before = markers.in_vocabulary(stored.tokenizer()), stored.token_tables.new_tokens
    settled = {*before.pieces, *before.stored_config.trainable_tokens}
    ids = {token: n for token, n in found.ids.items() if n not in settled}
    return found._replace(ids=ids) if ids else None


def untrained_in(corpus: Corpus, stored: StoredModel, doubtful: Markers) -> dict[str, int]:
    """The ids of those that `corpus` uses, and whose rows look untrained. It fetches the weights."""
    ids = _used_in(corpus, untrained_markers(stored, doubtful))
    return {token: n for token, n in doubtful.ids.items() if n in ids}


def with_untrained_markers(
    stored: StoredModel, doubtful: Markers, corpus: Corpus, train: bool
) -> StoredModel:
    """`stored`, training those in `corpus` whose rows look untrained. It fetches the weights."""
    config, before = stored.model_config, stored.token_tables.new_tokens
    untrained = untrained_in(corpus, stored, doubtful)
    ids = set(untrained.values())
    if not untrained:
        return stored
    if not train:
        warn(f"the model never learnt {_shown(untrained)}, and --no-train-markers leaves those rows frozen.")
        return stored
    if newly_trained := [token for token, n in untrained.items() if n not in config.trainable_tokens]:
        say(
            f"The model never learnt the chat template's {_shown(newly_trained)}. Those rows are trained too."
        )
    if stored.adapters:  # They have been fitted to these rows.
        return _with_rows(stored, ids, {})
    pieces = {
        n: _pieces(stored.tokenizer(), token, before.stored_config.vocab) for token, n in untrained.items()
    }
    return _with_rows(stored, ids, pieces)


def require_no_new_markers(resumed: StoredModel, settings: JobSettings) -> None:
    """A resumed run cannot gain rows, so it refuses another template whose markers would need them."""
    stored = resumed.with_chat_settings(settings)
    config, earlier = stored.model_config, resumed.prompting.chat_template
    is_same = stored.prompting.chat_template == earlier
    if is_same or not (config.lora and settings.allow_data_change) or settings.train_markers is False:
        return
    ids = markers.in_vocabulary(stored.tokenizer()).ids
    unknown = markers.unknown_to(stored.tokenizer(), earlier)
    if frozen := [token for token in unknown if token in ids and ids[token] not in config.trainable_tokens]:
        raise UserError(
            f"This --chat-template has {_shown(frozen)}, whose rows the run does not train. Start a new run "
            "with --model set to this one."
        )


def _with_rows(stored: StoredModel, ids: Iterable[int], pieces: Mapping[int, Sequence[int]]) -> StoredModel:
    """Makes the rows of `ids` trainable, and those of `pieces`, which start anew."""
    config, before = stored.model_config, stored.token_tables.new_tokens
    trainable = sorted({*config.trainable_tokens, *ids, *pieces})
    config = config.with_vocab(max(config.vocab, trainable[-1] + 1))
    return dataclasses.replace(
        stored,
        model_config=dataclasses.replace(config, trainable_tokens=tuple(trainable)),
        new_tokens=NewTokens(before.stored_config, {**before.pieces, **pieces}),
    )


def _pieces(tokenizer: Tokenizer, token: str, vocab: int) -> tuple[int, ...]:
    """The ids below `vocab` that spell `token`. One that the tokenizer knows is cut, so as not to match."""
    parts = [token] if tokenizer.backend.token_to_id(token) is None else [token[:1], token[1:]]
    prefix, count = tokenizer.continuation
    encodings = tokenizer.backend.encode_batch([prefix + part for part in parts], add_special_tokens=False)
    return tuple(piece for encoding in encodings for piece in encoding.ids[count:] if piece < vocab)


def _require_decodable(tokenizer: Tokenizer, added: _Additions) -> None:
    """A byte-level tokenizer takes some letters in an added token, such as é, for single bytes."""
    for token in added.asked:
        decoded = tokenizer.backend.decode([added.ids[token]], skip_special_tokens=False)
        if decoded.strip() != token.replace("▁", " ").strip():
            raise UserError(
                f"This model's tokenizer cannot hold {token!r} as one token: it would be generated as "
                f"{decoded!r}. Leave it out of --add-tokens."
            )


def _used_in(corpus: Corpus, ids: Sequence[int]) -> set[int]:
    used: set[int] = set()
    for store in (source.store for source in corpus.sources if ids):
        for start in range(0, len(store.ids), _SCANNED_TOKENS):
            with store.releasing_pages():
                part = store.ids[start : start + _SCANNED_TOKENS]
                used |= {token for token in set(ids) - used if np.any(part == token)}
    return used


def _announce(added: _Additions, old_vocab: int, vocab: int) -> None:
    asked, unknown, new = added.asked, added.unknown, added.new
    if unknown:
        say(f"The model does not know the chat template's {_shown(unknown)}. Those rows are trained too.")
    if known := [token for token in asked if token not in new]:
        say(f"The vocabulary has {_shown(known)} already. Those rows are trained from where they are.")
    if new:
        room = f"grows from {old_vocab:,} to {vocab:,}" if vocab > old_vocab else "has spare rows for them"
        say(f"Adding {len(new):,} token(s): {_shown(new)}. The vocabulary {room}.")


def _shown(tokens: Iterable[str]) -> str:
    return printable(listed(list(tokens)))
