"""The way into `data/`: from the settings that name sources to their examples and batches."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tune.config.settings import BatchSettings, ColumnSettings, ReadSettings
from tpu_tune.console.display import say, warn
from tpu_tune.data.batching.batches import Batches
from tpu_tune.data.batching.examples import Examples
from tpu_tune.data.readers.rows import Row, listed
from tpu_tune.data.readers.sources import DataSource, open_data
from tpu_tune.data.shapes import Shape, detect_shape, has_columns, named_columns
from tpu_tune.data.tokenization.infilling import Infilling
from tpu_tune.data.tokenization.preparing import prepare, reading_for
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.storage.folders import key_of

COLUMN_SETTINGS = tuple(ColumnSettings.__dataclass_fields__)


@dataclass(frozen=True)
class Shaped:
    """A source whose first row has been looked at."""

    source: DataSource
    shape: Shape
    settings: ReadSettings
    """With the column settings that apply to this source."""
    first_row: Row

    def announce(self) -> None:
        count, unused = len(self.source.files), self.shape.unused(self.first_row)
        message = f"Reading {self.source.name}{f' from {count:,} files' * (count > 1)} as {self.shape}."
        if also := self.shape.also_used(self.first_row):
            message += f" Also used: {listed(also)}."
        if unused:
            message += f" Not used: {listed(unused)}."
        if unused and self.shape.kind == "text" and not self.settings.text_column:
            message += " To train on answers instead, name --prompt-column and --response-column."
            message = f"Warning: {message}"
        say(message)


def look_at(
    names: Sequence[str],
    settings: ReadSettings,
    usual: ColumnSettings | None = None,
    without: Sequence[str] | None = None,
    detect: Callable[[Row, ColumnSettings], Shape] = detect_shape,
) -> list[Shaped]:
    """`usual` are a run's column settings, which hold for a source that has its columns.

    In a mix, a source without the named columns is recognized by its own. The files of the sources in
    `without` are left out of folders and globs.
    """
    is_named = bool(named_columns(settings))
    wanted = _with_columns(settings, settings if is_named or not usual else usual)
    sources = [open_data(name, without, wanted, is_mixed=len(names) > 1) for name in names]
    fits = [
        has_columns(s.first_row(reading_for(wanted), settings.skip_bad_rows).cells, wanted) for s in sources
    ]
    shaped = []
    for source, fit in zip(sources, fits, strict=True):
        own = wanted if fit or (is_named and not any(fits)) else _with_columns(settings, ColumnSettings())
        row = source.first_row(reading_for(own), settings.skip_bad_rows)
        shape = detect(row, own)
        shaped.append(Shaped(source, shape, own, row))
    return shaped


def _with_columns(settings: ReadSettings, columns: ColumnSettings) -> ReadSettings:
    return dataclasses.replace(settings, **{name: getattr(columns, name) for name in COLUMN_SETTINGS})


def columns_used(shaped: Sequence[Shaped]) -> dict[str, Any]:
    used = next((s.settings for s in shaped if named_columns(s.settings)), ColumnSettings())
    return {name: getattr(used, name) for name in COLUMN_SETTINGS}


def check_settings(shaped: Sequence[Shaped], settings: BatchSettings) -> None:
    """Refuses settings that would have no effect on this data."""
    kinds = {s.shape.kind for s in shaped}
    if kinds == {"text"} and (settings.system or settings.chat_template):
        raise UserError(
            "--system and --chat-template are for chats, and this data is text. Drop them, or name "
            "--prompt-column and --response-column."
        )
    if settings.fim_rate and "text" not in kinds:
        raise UserError("--fim-rate is for text and code, and this data has none. Drop it.")
    if settings.prompt_template and "\\n" in settings.prompt_template:
        warn("--prompt-template has a backslash and an n, not a line end. In bash, write $'a\\nb' for one.")


@dataclass(frozen=True)
class Corpus:
    sources: Sequence[Examples]
    weights: Sequence[float] | None = None

    @classmethod
    def tokenized(
        cls,
        shaped: Sequence[Shaped],
        settings: BatchSettings,
        vocab: int,
        tokenizer: Callable[[], Tokenizer],
        weights: Sequence[float] | None = None,
        start_id: int | None = None,
    ) -> "Corpus":
        s, sources = settings, []
        assert s.seq_len
        spm_rate = 0.5 if s.fim_spm_rate is None else s.fim_spm_rate
        infilling = Infilling(s.fim_rate, spm_rate, s.seq_len, getattr(s, "seed", 0)) if s.fim_rate else None
        for one in shaped:
            one.announce()
            own = infilling if one.shape.kind == "text" else None
            store = prepare(one.source, one.shape, one.settings, vocab, tokenizer, own)
            sources.append(Examples.all_of(one.source, one.shape, store, start_id))
        return cls(sources, weights)

    @property
    def skipped(self) -> int:
        return sum(source.skipped for source in self.sources)

    @property
    def is_chat(self) -> bool | None:
        """Whether prompts should be chat messages after training on this. Token ids do not say."""
        known = [source.shape.is_chat for source in self.sources if source.shape.kind != "input_ids"]
        return any(known) if known else None

    @property
    def answer_opening(self) -> str | None:
        openings = {source.store.about["opening"] for source in self.sources if source.shape.is_chat}
        return openings.pop() if len(openings) == 1 else None

    @property
    def prompt_template(self) -> str | None:
        return next(filter(None, (source.shape.prompt_template for source in self.sources)), None)

    @property
    def longest(self) -> int:
        return max(int(source.lengths.max(initial=0)) for source in self.sources)

    @property
    def longest_indivisible(self) -> int:
        """The tokens of the longest chat or labelled row, which no shorter row can hold."""
        return max(source.longest_indivisible for source in self.sources)

    def too_long(self, seq_len: int) -> list[str]:
        """For each source that would lose any in rows of `seq_len`, which examples those are."""
        lost = [(source, source.too_long(seq_len)) for source in self.sources]
        return [f"{source.described(long)} of {source.name}" for source, long in lost if long.any()]

    def split(self, share: float, seed: int) -> tuple["Corpus", "Corpus"]:
        kept, held = zip(*(source.split(share, seed) for source in self.sources), strict=True)
        return Corpus(kept, self.weights), Corpus(held)

    def fitted(self, seq_len: int) -> "Corpus":
        """Also warns of all that was skipped or passed over."""
        sources = [source.fitted(seq_len) for source in self.sources]
        for source in sources:
            for note in source.notes:
                warn(f"{source.name}: {note}")
        return Corpus(sources, self.weights)

    def batches(
        self, seq_len: int, batch_size: int, packing: bool, seed: int = 0, pack_len: int | None = None
    ) -> Batches:
        return Batches(self.sources, seq_len, batch_size, packing, seed, self.weights, pack_len)

    def steps_per_epoch(
        self, seq_len: int, batch_size: int, packing: bool, pack_len: int | None = None
    ) -> int:
        """Once it is fitted to `seq_len`."""
        fitted = Corpus([source.fitted(seq_len) for source in self.sources], self.weights)
        return fitted.batches(seq_len, batch_size, packing, pack_len=pack_len).per_epoch

    def rows_digest(self) -> str:
        """Names the rows as they were read, however they are tokenized."""
        return key_of([source.store.rows_digest for source in self.sources])

    def fingerprint(self) -> str:
        each = [source.fingerprint() for source in self.sources]
        return each[0] if len(each) == 1 else key_of(each)
