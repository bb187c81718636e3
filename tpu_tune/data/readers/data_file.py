"""One data file, on disk or in a bucket, as a stream of bytes or of text."""

import contextlib
import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tpu_tune.errors import UserError
from tpu_tune.storage import buckets

ROW_LIMIT = 2**24
"""The most characters in a row. It bounds the memory that reading a file takes."""
TOO_LONG = f"the row is over the limit of {ROW_LIMIT:,} characters. Split it, or save long text as .txt."

JSON = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm")
TABLES = (*JSON, *WORKBOOKS, ".csv", ".tsv", ".parquet")

_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
"""Excel's "Unicode Text" and PowerShell's `>` write UTF-16, and say so in the file's first bytes."""

_BAD_BYTE = re.compile("[\udc80-\udcff]")
"""What `errors="surrogateescape"` makes of a byte that cannot be decoded."""


@dataclass(frozen=True, slots=True)
class DataFile:
    url: str
    label: str
    """Its name in messages."""
    relative: str
    """Its path inside its source."""
    size: int
    version: str
    """Changes whenever the content does."""
    format: str = ""
    """The suffix of its real format, for a .txt file that holds rows."""
    sheet: str = ""
    """For a workbook, the sheet to read."""

    @property
    def suffix(self) -> str:
        return self.format or PurePosixPath(self.relative.lower().removesuffix(".gz")).suffix

    @property
    def title(self) -> str:
        return f"{self.relative}, sheet '{self.sheet}'" if self.sheet else self.relative

    def place(self, line: int) -> str:
        """How messages name one of its lines or rows."""
        unit = "row" if self.suffix in (".parquet", *WORKBOOKS) else "line"
        return f"{self.label}, {unit} {line}"

    @contextlib.contextmanager
    def raw(self) -> Iterator[IO[bytes]]:
        """Opens its bytes. A failure to read or decompress them becomes a `UserError`."""
        try:
            if buckets.is_bucket(self.url):
                with buckets.explained(self.url):
                    opened = buckets.filesystem().open(self.url, "rb", block_size=2**23)
            else:
                opened = Path(self.url).open("rb")  # noqa: SIM115
            with opened:
                yield opened
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{self.label} is a damaged gzip file: {error}. Copy it again.") from None
        except OSError as error:
            raise UserError(f"Cannot read {self.label}: {error}. Check its permissions.") from None

    def digest(self) -> str:
        with self.raw() as stream:
            digest = hashlib.sha256()
            while block := stream.read(2**22):
                digest.update(block)
        return digest.hexdigest()


def decompressed(raw: IO[bytes]) -> Any:
    is_gzip = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    return gzip.GzipFile(fileobj=raw) if is_gzip else raw


@contextlib.contextmanager
def decoded(file: DataFile, stream: IO[bytes], encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """The text of `stream`, with \\n for each line end. `encoding` is for a file with no byte-order mark.

    Bytes that cannot be decoded are left for `find_bad_bytes`, so that an error can name their line.
    """
    marked = json.detect_encoding(stream.read(4))
    stream.seek(0)
    codec = marked if marked in _WITH_A_MARK else encoding or "utf-8"
    try:
        text = io.TextIOWrapper(stream, codec, errors="surrogateescape")
    except LookupError:
        raise UserError(f"There is no text encoding '{encoding}'. Try --encoding cp1252.") from None
    try:
        yield text
    except UnicodeError:
        raise UserError(f"{file.label}: {wrong_encoding(encoding)}") from None


def find_bad_bytes(text: str, encoding: str | None) -> tuple[int, str] | None:
    """If `text` has NULs or undecoded bytes: the number of lines before them, and the error's message."""
    if not text.isascii() and (found := _BAD_BYTE.search(text)):
        return text.count("\n", 0, found.start()), wrong_encoding(encoding)
    if "\0" in text:
        problem = "it holds NUL bytes. Remove them, or for UTF-16 add --encoding utf-16-le."
        return text.count("\n", 0, text.index("\0")), problem
    return None


def wrong_encoding(encoding: str | None) -> str:
    if encoding:
        return (
            f"this is not {encoding} text, and --encoding applies to every file without a byte-order mark. "
            "Name the right one, or save the files as UTF-8 and drop it."
        )
    return (
        "this is not UTF-8 text. Save the file as UTF-8, or name its encoding: --encoding cp1252 for "
        "Excel's CSV on a Western Windows."
    )
