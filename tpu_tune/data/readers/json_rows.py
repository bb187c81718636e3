"""Streams the rows of JSON Lines, of a JSON array, or of JSON objects that follow each other."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tpu_tune.data.readers.data_file import ROW_LIMIT, TOO_LONG, File, unreadable
from tpu_tune.data.readers.rows import NESTING_LIMIT, TOO_DEEP, BadRow, Decimal, Reading, Row, is_too_deep
from tpu_tune.errors import UserError

_SPACE = re.compile(r"\s*")
_NOT_BY_LINE = re.compile(r"\s*(\[\s*[{\]]|\{ *\n)")


def read(file: File, text: IO[str], reading: Reading) -> Iterator[Row | BadRow]:
    by_line = not _NOT_BY_LINE.match(text.read(4096))
    text.seek(0)
    decoder = _Decoder(file, reading)
    return _lines(file, text, decoder) if by_line else _Values(file, text, decoder).rows()


class _Decoder(json.JSONDecoder):
    """Notices a repeated key, where the plain decoder would keep the last one."""

    def __init__(self, file: File, reading: Reading) -> None:
        super().__init__(object_pairs_hook=self._object, parse_float=Decimal)
        self._file, self._encoding = file, reading.encoding
        self.repeated: str | None = None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        cells = dict(pairs)
        if len(cells) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            self.repeated = next(a for a, b in itertools.pairwise(keys) if a == b)
        return cells

    def unreadable(self, line: int, source: str) -> BadRow | None:
        found = unreadable(source, self._encoding)
        return BadRow(self._file, line + found[0], found[1]) if found else None

    def row(self, line: int, source: str, cells: Any) -> Row | BadRow:
        if not isinstance(cells, dict):
            problem = (
                f'this is a {type(cells).__name__}. Each row must be an object, such as {{"text": "..."}}.'
            )
        elif self.repeated is not None:
            problem = f"the key '{self.repeated}' appears twice. Keep one."
        elif source.count("[") + source.count("{") > NESTING_LIMIT and is_too_deep(cells):
            problem = TOO_DEEP
        else:
            return self.unreadable(line, source) or Row(self._file, line, cells)
        return BadRow(self._file, line, problem)


def _lines(file: File, text: IO[str], decoder: _Decoder) -> Iterator[Row | BadRow]:
    for number, line in enumerate(iter(lambda: text.readline(ROW_LIMIT + 1), ""), start=1):
        if len(line) > ROW_LIMIT:
            yield BadRow(file, number, TOO_LONG)
            while line and not line.endswith("\n"):
                line = text.readline(ROW_LIMIT)
            continue
        if not (line := line.lstrip("\ufeff").strip()):  # Joined files keep their byte-order marks.
            continue
        decoder.repeated = None
        try:
            cells = decoder.decode(line)
        except RecursionError:
            yield BadRow(file, number, TOO_DEEP)
        except ValueError as error:
            reason = getattr(error, "msg", "a number is too long")
            yield decoder.unreadable(number, line) or BadRow(
                file, number, f"bad JSON ({reason}). Each line must be one whole JSON object."
            )
        else:
            yield decoder.row(number, line, cells)


class _Values:
    """Holds a window of the file. After bad JSON the next row cannot be found, so that ends the reading."""

    def __init__(self, file: File, text: IO[str], decoder: _Decoder) -> None:
        self._file, self._text, self._decoder = file, text, decoder
        self._window, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row | BadRow]:
        if not self._take("["):
            while self._next():
                yield self._row()
            return
        if not self._take("]"):
            yield self._row()
            while self._take(","):
                yield self._row()
            if not self._take("]"):
                raise self._fatal("bad JSON (expected , or ]). The file may be cut short.")
        if self._next():
            raise self._fatal("more follows the JSON array. Give one array of objects, or an object a line.")

    def _row(self) -> Row | BadRow:
        self._next()
        while True:
            self._decoder.repeated = None
            try:
                cells, end = self._decoder.raw_decode(self._window, self._at)
                break
            except RecursionError:
                raise self._fatal(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if is_cut and len(self._window) - self._at > ROW_LIMIT:
                    raise self._fatal(TOO_LONG) from None
                if not (is_cut and self._read_on()):
                    self._move(error.pos)
                    raise self._fatal(f"bad JSON ({error.msg}). Correct it there.") from None
            except ValueError:
                raise self._fatal("bad JSON (a number is too long). Put it in quotes.") from None
        row = self._decoder.row(self._line, self._window[self._at : end], cells)
        self._move(end)
        return row

    def _next(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._window, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._read_on():
                return self._window[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._next() == character
        self._at += found
        return found

    def _move(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        if more := self._text.read(max(2**18, len(self._window) - self._at)):
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _fatal(self, problem: str) -> UserError:
        return UserError(f"{self._file.place(self._line)}: {problem}")
