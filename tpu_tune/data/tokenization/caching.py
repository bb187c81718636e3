"""Tokenizes a source into the cache, once for each content, tokenizer and set of settings."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tpu_tune.config.settings import ReadSettings
from tpu_tune.console.display import byte_size
from tpu_tune.console.progress_bar import ProgressBar
from tpu_tune.data.chat.sandbox import Overrun
from tpu_tune.data.formats.dataset_format import DatasetFormat
from tpu_tune.data.formats.unsupported_rows import check_answer
from tpu_tune.data.readers.data_file import ROW_LIMIT
from tpu_tune.data.readers.rows import BadRow, Reading, Row, RowsDigest
from tpu_tune.data.sources.notes import Notes
from tpu_tune.data.sources.source import DataSource, read_options
from tpu_tune.data.tokenization.encoders import ChatEncoder, Draft, Encoder, IdsEncoder, TextEncoder
from tpu_tune.data.tokenization.fim import InfillEncoder, Infilling
from tpu_tune.data.tokenization.store import Store, Writer
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.storage.folders import cached, key_of

_VERSION = 2
"""Raise this with any change to the tokens that a source gives, or to the store's files."""

_GROUP = 2**19 * min(os.cpu_count() or 1, 16)
"""Characters that the tokenizer's threads share at a time."""


def prepare(
    source: DataSource,
    data_format: DatasetFormat,
    settings: ReadSettings,
    vocab: int,
    tokenizer: Callable[[], Tokenizer],
    infilling: Infilling | None,
) -> Store:
    def make(folder: Path) -> None:
        notes = Notes(source)
        reading = dataclasses.replace(read_options(settings), note=notes.add)
        if data_format.is_chat:  # A file that is an answer must stay whole.
            reading = dataclasses.replace(reading, block=2 * ROW_LIMIT)
        encoder: Encoder
        if data_format.kind == "input_ids":
            encoder = IdsEncoder(data_format, vocab)
        elif infilling:
            encoder = InfillEncoder(data_format, tokenizer().literal(), reading, infilling)
        else:
            encoder = (ChatEncoder if data_format.is_chat else TextEncoder)(data_format, tokenizer(), reading)
        writer, digest = Writer(folder), RowsDigest(source.is_documents)
        _Pipeline(source, data_format, encoder, writer, notes, digest, settings.skip_bad_rows).run(reading)
        opening = encoder.opening if isinstance(encoder, ChatEncoder) else None
        start = tokenizer().start if data_format.kind == "text" else []
        writer.finish({"notes": notes.kept, "opening": opening, "start": start, "rows_digest": str(digest)})

    tokens = vocab if data_format.kind == "input_ids" else tokenizer().identity(data_format.is_chat)
    execution = [dataclasses.astuple(data_format), settings.encoding, settings.skip_bad_rows, infilling]
    return Store(cached("tokens", key_of([_VERSION, source.digest(), tokens, execution]), make))


@dataclasses.dataclass
class _Pipeline:
    """This thread reads, renders and writes while the tokenizer's threads work on the group between."""

    source: DataSource
    format: DatasetFormat
    encoder: Encoder
    writer: Writer
    notes: Notes
    digest: RowsDigest
    skip_bad_rows: bool

    def run(self, reading: Reading) -> None:
        pending: collections.deque = collections.deque()
        size = self.source.size
        with ProgressBar(size) as meter, ThreadPoolExecutor(1) as pool:
            for group in self._groups(reading):
                pending.append(
                    (group, pool.submit(self.encoder.encode_all, [text for _, _, (text, _) in group]))
                )
                if len(pending) > 1:
                    self._write(*pending.popleft())
                done = self.source.position
                meter.show(done, f"Tokenizing {self.source.name}: {byte_size(done)} of {byte_size(size)}")
            self._write(*pending.popleft())

    def _groups(self, reading: Reading) -> Iterator[list[tuple[int, Row, Draft]]]:
        group, size, announced = [], 0, None
        for number, row in enumerate(self.source.rows(reading)):
            if isinstance(row, BadRow):
                self.notes.bad(row, self.skip_bad_rows)
                continue
            self.digest.add(row)
            announced = announced or set(row.cells)
            if not row.cells.keys() <= announced and any(
                row.cells[name] and name not in announced for name in self.format.unused(row)
            ):
                self.notes.add(
                    row.file, row.line, "row(s) with a column that the first lacks, and that is not used"
                )
            try:
                check_answer(row, self.format)
                drafts = list(self.encoder.drafts(row))
            except Overrun:  # Skipping would spend the limit again on each row.
                raise
            except UserError as error:
                self._refuse(row, error)
                continue
            for draft in drafts:
                group.append((number, row, draft))
                if (size := size + len(draft[0]) + 64) >= _GROUP:
                    yield group
                    group, size = [], 0
        yield group

    def _write(self, group: list[tuple[int, Row, Draft]], encodings: Future[list[Any]]) -> None:
        for (number, row, (_, finish)), encoding in zip(group, encodings.result(), strict=True):
            try:
                for encoded in finish(encoding):
                    self.writer.add(encoded, number, self.notes.numbers[row.file.url], row.line)
            except UserError as error:
                self._refuse(row, error)
        self.writer.flush()

    def _refuse(self, row: Row, error: UserError) -> None:
        self.notes.bad(error if isinstance(error, BadRow) else row.error(str(error)), self.skip_bad_rows)
