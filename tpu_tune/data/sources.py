"""What `--data` names, as a stream of rows."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from tpu_tune import buckets
from tpu_tune.data import catalogs, documents, json_rows, objects, table_rows
from tpu_tune.data.listing import find_files, local_file
from tpu_tune.data.opening import File, decoded, unpacked
from tpu_tune.data.rows import BadRow, Reading, Row, listed
from tpu_tune.display import warn
from tpu_tune.errors import UserError
from tpu_tune.files import user_path
from tpu_tune.folders import remembered

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (*_JSON, ".csv", ".tsv", ".parquet")
_ABOUT_THE_DATA = re.compile(
    r"(.*/)?(readme|licen[sc]e|notice|_success|.*\.report\.json)[^/]*", re.IGNORECASE
)
_HELD_OUT = re.compile(r"(\b|_)(test|valid|validation|val|dev|eval)(\b|_)", re.IGNORECASE)
_WORTH_REMEMBERING = 2**24


@dataclass
class DataSource:
    name: str
    files: Sequence[File]
    is_documents: bool
    """Whether each file is one text, and not a table of rows."""
    _behind: int = 0
    _stream: IO[bytes] | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def position(self) -> int:
        """The bytes that `rows` has read."""
        return self._behind + (self._stream.tell() if self._stream and not self._stream.closed else 0)

    def rows(self, reading: Reading) -> Iterator[Row | BadRow]:
        self._behind = 0
        for file in self.files:
            with file.raw() as self._stream:
                stream = unpacked(self._stream)
                if file.suffix == ".parquet" and not self.is_documents:
                    yield from table_rows.read_parquet(file, stream)
                else:
                    tables = json_rows.read if file.suffix in _JSON else table_rows.read_csv
                    with decoded(file, stream, reading.encoding) as text:
                        yield from (documents.read if self.is_documents else tables)(file, text, reading)
            self._behind += file.size

    def first_row(self, reading: Reading, skip_bad_rows: bool = False) -> Row:
        bad = None
        for row in self.rows(reading):
            if isinstance(row, Row):
                return row
            bad = bad or row
            if not skip_bad_rows:
                break
        raise bad or UserError(f"{self.name} has no rows. Add examples to it, or check the path.")

    def digest(self) -> str:
        """Names the content, wherever it lies. Large files are read for that once, until they change."""

        def from_content() -> str:
            each = [
                (file.relative if self.is_documents else file.suffix, file.digest()) for file in self.files
            ]
            return hashlib.sha256(json.dumps([self.is_documents, each]).encode()).hexdigest()

        if self.size < _WORTH_REMEMBERING and len(self.files) < 100:
            return from_content()
        return remembered([(file.url, file.size, file.version) for file in self.files], from_content)


def full_name(name: str) -> str:
    """The name that finds the same source from any working folder."""
    is_path = not (buckets.is_bucket(name) or catalogs.is_named(name) or "://" in name)
    return str(user_path(name).absolute()) if is_path else name


def require_data(names: Sequence[str] | None) -> None:
    """Finds a wrong path without fetching or reading anything."""
    for name in names or ():
        if not (catalogs.is_named(name) or "://" in name or user_path(name).exists()):
            find_files(name)


def open_data(name: str) -> DataSource:
    if catalogs.is_named(name):
        path = catalogs.fetch(name)
        return DataSource(name, [local_file(path, path.name, name)], False)
    if label := objects.label(name):
        return DataSource(label, [local_file(user_path(name), objects.FILE, label)], False)
    files, passed_over = find_files(name)
    tables = [
        file for file in files if file.suffix in _TABLES and not _ABOUT_THE_DATA.fullmatch(file.relative)
    ]
    others = [file for file in files if file.suffix not in _TABLES]
    other_bytes = sum(file.size for file in others)
    if len(files) == 1:
        if others and not documents.language(files[0].relative):
            raise UserError(
                f"Cannot tell the format of {files[0].label}. Give JSON Lines (.jsonl), JSON, CSV, TSV, "
                "Parquet, text (.txt) or source code. Save a spreadsheet as CSV, and unpack an archive."
            )
    elif tables and all(_ABOUT_THE_DATA.fullmatch(file.relative) for file in others):
        kept = set(tables)
        passed_over += [file.relative for file in files if file not in kept]
        files, others = tables, []
        held = [file.relative for file in files if _HELD_OUT.search(file.relative)]
        if 0 < len(held) < len(files):
            warn(
                f"{name} includes {listed(held[:3])}. If that is for evaluation, name the others with a glob."
            )
    elif rows := [file.relative for file in tables if file.suffix != ".json" or file.size > other_bytes]:
        warn(
            f"{name} is read as documents, and so are {listed(rows[:3])}. To read their rows, name them with "
            "a glob such as 'folder/*.jsonl'."
        )
    if passed_over:
        warn(f"{name}: passed over {listed(sorted(passed_over))}.")
    return DataSource(name, files, is_documents=bool(others))
