"""Streams the rows of JSON Lines, of a JSON array, or of concatenated JSON objects."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tpu_tune.data.readers.data_file import ROW_LIMIT, TOO_LONG, DataFile, find_bad_bytes
from tpu_tune.data.readers.rows import (
    NESTING_LIMIT,
    TOO_DEEP,
    BadRow,
    JsonFloat,
    ReadOptions,
    Row,
    is_too_deep,
)
from tpu_tune.errors import UserError

_SPACE = re.compile(r"\s*")
_NOT_BY_LINE = re.compile(r"\s*(\[\s*[{\]]|\{ *\n)")


def read(file: DataFile, text: IO[str], options: ReadOptions) -> Iterator[Row | BadRow]:
    by_line = not _NOT_BY_LINE.match(text.read(4096))
    text.seek(0)
    decoder = _RowDecoder(file, options)
    return _lines(file, text, decoder) if by_line else _JsonStream(file, text, decoder).rows()


class _RowDecoder(json.JSONDecoder):
    """Keeps each number's spelling, and notices a repeated key, of which `json` would keep the last value."""

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        super().__init__(object_pairs_hook=self._object, parse_float=JsonFloat)
        self._file, self._encoding = file, options.encoding
        self.repeated: str | None = None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        cells = dict(pairs)
        if len(cells) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            self.repeated = next(a for a, b in itertools.pairwise(keys) if a == b)
        return cells

    def encoding_error(self, line: int, source: str) -> BadRow | None:
        bad_bytes = find_bad_bytes(source, self._encoding)
        if not bad_bytes:
            return None
        lines_before, problem = bad_bytes
        return BadRow(self._file, line + lines_before, problem)

    def row(self, line: int, source: str, cells: Any) -> Row | BadRow:
        """The row for the value `cells`, which was decoded from the text `source`."""
        if not isinstance(cells, dict):
            problem = (
                f'this is a {type(cells).__name__}. Each row must be an object, such as {{"text": "..."}}.'
            )
        elif self.repeated is not None:
            problem = f"the key '{self.repeated}' appears twice. Keep one."
        elif source.count("[") + source.count("{") > NESTING_LIMIT and is_too_deep(cells):
            problem = TOO_DEEP
        else:
            return self.encoding_error(line, source) or Row(self._file, line, cells)
        return BadRow(self._file, line, problem)


def _lines(file: DataFile, text: IO[str], decoder: _RowDecoder) -> Iterator[Row | BadRow]:
    """JSON Lines. A bad line does not affect the next."""
    for number, line in enumerate(iter(lambda: text.readline(ROW_LIMIT + 1), ""), start=1):
        if len(line) > ROW_LIMIT:
            yield BadRow(file, number, TOO_LONG)
            while line and not line.endswith("\n"):
                line = text.readline(ROW_LIMIT)
            continue
        line = line.lstrip("\ufeff").strip()  # Concatenated files keep their byte-order marks.
        if not line:
            continue
        decoder.repeated = None
        try:
            cells = decoder.decode(line)
        except RecursionError:
            yield BadRow(file, number, TOO_DEEP)
        except ValueError as error:
            reason = getattr(error, "msg", "a number is too long")
            yield decoder.encoding_error(number, line) or BadRow(
                file, number, f"bad JSON ({reason}). Each line must be one whole JSON object."
            )
        else:
            yield decoder.row(number, line, cells)


class _JsonStream:
    """Decodes one value at a time from a window of the file. Bad JSON is fatal: it hides the next row.

    Not ijson, which names no line in errors, respells 1e5, refuses NaN and turns a lone surrogate into "?".
    """

    def __init__(self, file: DataFile, text: IO[str], decoder: _RowDecoder) -> None:
        self._file, self._text, self._decoder = file, text, decoder
        self._window, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row | BadRow]:
        if not self._accept("["):
            while self._peek():
                yield self._row()
            return
        if not self._accept("]"):
            yield self._row()
            while self._accept(","):
                yield self._row()
            if not self._accept("]"):
                raise self._fatal("bad JSON (expected , or ]). The file may be cut short.")
        if self._peek():
            raise self._fatal("more follows the JSON array. Give one array of objects, or an object a line.")

    def _row(self) -> Row | BadRow:
        self._peek()
        while True:
            self._decoder.repeated = None
            try:
                cells, end = self._decoder.raw_decode(self._window, self._at)
                break
            except RecursionError:
                raise self._fatal(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if is_incomplete and len(self._window) - self._at > ROW_LIMIT:
                    raise self._fatal(TOO_LONG) from None
                if not (is_incomplete and self._extend_window()):
                    self._advance(error.pos)
                    raise self._fatal(f"bad JSON ({error.msg}). Correct it there.") from None
            except ValueError:
                raise self._fatal("bad JSON (a number is too long). Put it in quotes.") from None
        row = self._decoder.row(self._line, self._window[self._at : end], cells)
        self._advance(end)
        return row

    def _peek(self) -> str:
        """Skips white space, and gives the next character, or "" at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._window, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._extend_window():
                return self._window[self._at : self._at + 1]

    def _accept(self, character: str) -> bool:
        """Consumes `character` if it comes next."""
        if self._peek() != character:
            return False
        self._at += 1
        return True

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _extend_window(self) -> bool:
        """Drops what is consumed, and reads at least as much as is left. False at the end of the file."""
        if more := self._text.read(max(2**18, len(self._window) - self._at)):
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _fatal(self, problem: str) -> UserError:
        return UserError(f"{self._file.place(self._line)}: {problem}")
