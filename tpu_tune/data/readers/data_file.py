"""One data file, here or in a bucket, as a stream of bytes or of text."""

import codecs
import contextlib
import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tpu_tune.errors import UserError
from tpu_tune.storage import buckets

ROW_LIMIT = 2**24
"""Characters in a row. It bounds the memory that a file can take."""
TOO_LONG = f"the row is over the limit of {ROW_LIMIT:,} characters. Split it, or save long text as .txt."

JSON = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm")
TABLES = (*JSON, *WORKBOOKS, ".csv", ".tsv", ".parquet")

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # It starts like UTF-16's.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class File:
    url: str
    label: str
    """Its name in messages."""
    relative: str
    """Its path inside its source."""
    size: int
    version: str
    """Changes whenever the content does."""
    format: str = ""
    """The suffix that its content calls for, if its name has another."""
    sheet: str = ""
    """Which part of a workbook is meant."""

    @property
    def suffix(self) -> str:
        return self.format or PurePosixPath(self.relative.lower().removesuffix(".gz")).suffix

    @property
    def title(self) -> str:
        return f"{self.relative}, sheet '{self.sheet}'" if self.sheet else self.relative

    def place(self, line: int) -> str:
        return f"{self.label}, {'row' if self.suffix in ('.parquet', *WORKBOOKS) else 'line'} {line}"

    @contextlib.contextmanager
    def raw(self) -> Iterator[IO[bytes]]:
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


def unpacked(raw: IO[bytes]) -> Any:
    return gzip.GzipFile(fileobj=raw) if _peek(raw, 2) == b"\x1f\x8b" else raw


@contextlib.contextmanager
def decoded(file: File, stream: IO[bytes], encoding: str | None) -> Iterator[IO[str]]:
    """A byte-order mark outranks `encoding`, and so does plain UTF-8.

    Line ends become \\n; bad bytes are left for `unreadable`."""
    start = _peek(stream, 4)
    name = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")
    if name == encoding and b"\0" not in start and _is_utf8(stream):
        name = "utf-8"
    try:
        text = io.TextIOWrapper(stream, name, errors="surrogateescape")
    except LookupError:
        raise UserError(f"There is no text encoding '{name}'. Try --encoding cp1252.") from None
    try:
        yield text
    except UnicodeError as error:
        raise UserError(f"{file.label} is not {name} text: {error}. Save it as UTF-8.") from None


def unreadable(text: str, encoding: str | None) -> tuple[int, str] | None:
    """How many lines into `text` its bytes were not text, and what to do about it."""
    if (at := text.find("\0")) >= 0:
        problem = "it holds NUL bytes. Remove them, or for UTF-16 add --encoding utf-16-le."
    elif not text.isascii() and (found := _UNDECODED.search(text)):
        at = found.start()
        problem = (
            f"this is not {encoding or 'UTF-8'} text. Save the file as UTF-8, or name its encoding, such as "
            "--encoding cp1252 for Excel on a Western Windows."
        )
    else:
        return None
    return text.count("\n", 0, at), problem


def _is_utf8(stream: IO[bytes]) -> bool:
    """Judges by the first block that is not ASCII. Text in another encoding hardly ever passes."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while block := stream.read(2**20):
            if not decoder.decode(block).isascii():
                return True
        return False
    except UnicodeDecodeError:
        return False
    finally:
        stream.seek(0)


def _peek(stream: IO[bytes], count: int) -> bytes:
    start = stream.read(count)
    stream.seek(0)
    return start
