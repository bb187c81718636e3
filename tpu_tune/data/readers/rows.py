"""A row of data that knows where it came from, and what is wrong with one that cannot be used."""

import hashlib
import json
import math
import reprlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from tpu_tune.data.readers.data_file import ROW_LIMIT, TOO_LONG, File
from tpu_tune.errors import UserError

NESTING_LIMIT = 64
TOO_DEEP = f"the row is nested over the limit of {NESTING_LIMIT} levels. Flatten it."


class Decimal(float):
    """A JSON number that remembers how it was written, since 1.50 and 1.5 are different answers."""

    def __init__(self, text: str) -> None:
        self.text = text


class Unusable(str):
    """A spreadsheet's cell that is refused if it is used, and does no harm in another column."""

    problem: str

    def __new__(cls, text: str, problem: str) -> "Unusable":
        cell = super().__new__(cls, text)
        cell.problem = problem
        return cell


class BadRow(UserError):
    """Readers yield it, and do not raise it, where the rows after it can still be read."""

    def __init__(self, file: File, line: int, problem: str) -> None:
        super().__init__(f"{file.place(line)}: {problem}")
        self.file, self.line, self.problem = file, line, problem


@dataclass(frozen=True)
class Reading:
    """How to read a source's files."""

    encoding: str | None = None
    is_header: Callable[[Collection[str]], bool] = lambda names: True
    """Whether a table's line names columns that could be used."""
    block: int = 2**13
    """A longer text file comes in parts of about this many characters."""
    note: Callable[[File, int, str], None] = field(default=lambda file, line, what: None)
    """Hears of what was passed over."""


def plain_name(name: str) -> str:
    return name.strip().casefold()


def own_spelling(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that is `name`, whatever its letter case or outer spaces."""
    wanted = plain_name(name)
    return next((other for other in names if plain_name(other) == wanted), None)


@dataclass(slots=True)
class Row:
    file: File
    line: int
    cells: dict[str, Any]
    first: bool = True
    last: bool = True
    """These two are false inside a text that comes in parts."""

    def error(self, problem: str) -> BadRow:
        return BadRow(self.file, self.line, problem)

    def column(self, name: str) -> str | None:
        return name if name in self.cells else own_spelling(name, self.cells)

    def cell(self, name: str) -> Any:
        if (column := self.column(name)) is None:
            raise self.error(f"there is no column '{name}'. The columns are: {listed(self.cells)}.")
        return self.cells[column]

    def optional(self, name: str) -> Any:
        return None if (column := self.column(name)) is None else self.cells[column]

    def text(self, name: str) -> str:
        return self.as_text(self.cell(name), f"'{name}'")

    def as_text(self, value: Any, what: str) -> str:
        if isinstance(value, Decimal):
            return value.text
        if isinstance(value, Unusable):
            raise self.error(value.problem)
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return str(value)
        if not isinstance(value, str):
            shown = "null" if value is None else reprlib.repr(value)
            raise self.error(f"{what} must be text in quotes, but it is {shown}.")
        if len(value) > ROW_LIMIT:
            raise self.error(TOO_LONG)
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise self.error(
                f"{what} holds half of a \\u surrogate pair. Remove it or complete it."
            ) from None
        return value


class RowsDigest:
    """Names the cells of rows as they were read, whatever their file's path, encoding or line ends."""

    def __init__(self, is_documents: bool) -> None:
        self._is_documents = is_documents
        self._digest = hashlib.sha256()
        self._as_json = json.JSONEncoder(default=str).encode

    def add(self, row: Row) -> None:
        if self._is_documents:  # Where a text is cut into parts must not count. No text holds a NUL.
            text = row.cells["text"] + "\0" * row.last
        else:
            cells = {name: c.text if isinstance(c, Decimal) else c for name, c in sorted(row.cells.items())}
            text = self._as_json(cells)
        self._digest.update(text.encode(errors="surrogatepass"))

    def __str__(self) -> str:
        return self._digest.hexdigest()


def listed(names: Collection[str]) -> str:
    shown = [name if len(name) <= 40 else f"{name[:40]}..." for name in list(names)[:30]]
    shown = [repr(name) if "--" in name else name for name in shown]  # So that none is taken for a flag.
    return ", ".join(shown + ["..."] * (len(names) > 30))


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING_LIMIT):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
