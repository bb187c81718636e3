"""Reads JSON Lines and CSV files into rows that know their line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_tune.display import warn
from tpu_tune.errors import UserError
from tpu_tune.files import read_text, require_file


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, Any]

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {problem}")

    def column(self, name: str) -> str | None:
        """The row's own spelling of a column's name, whatever its letter case or outer spaces."""
        if name in self.cells:
            return name
        return next((c for c in self.cells if c.strip().casefold() == name.strip().casefold()), None)

    def cell(self, name: str) -> Any:
        if (column := self.column(name)) is None:
            raise self.error(f"there is no column '{name}'. The columns are: {', '.join(self.cells)}.")
        return self.cells[column]

    def text(self, name: str) -> str:
        return self.as_text(self.cell(name), f"'{name}'")

    def as_text(self, value: Any, what: str) -> str:
        if not isinstance(value, str):
            raise self.error(f"{what} must be text in quotes, but it is {json.dumps(value)[:40]}.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise self.error(
                f"{what} holds half of a \\u surrogate pair. Remove it or complete it."
            ) from None
        return value


def read_rows(path: Path) -> list[Row]:
    require_file(path)
    readers = {
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".json": _json_lines,
        ".csv": _csv,
        ".tsv": _csv,
    }
    if path.suffix.lower() not in readers:
        raise UserError(f"Cannot tell the format of {path}. Give JSON Lines (.jsonl) or CSV (.csv).")
    rows = list(readers[path.suffix.lower()](path, read_text(path)))
    if not rows:
        raise UserError(f"{path} has no rows. Add examples to it, or check the path.")
    return rows


def read_prompts(path: Path, column: str | None) -> list[str]:
    if path.suffix.lower() == ".txt" and column is None:
        prompts = [line.rstrip("\n") for line in _lines(read_text(path)) if line.strip()]
        if not prompts:
            raise UserError(f"{path} has no prompts. Put one on each line.")
        return prompts
    rows = read_rows(path)
    if column is None and not rows[0].column("prompt"):
        raise UserError(f"{path} has the columns {', '.join(rows[0].cells)}. Name one with --prompt-column.")
    return [row.text(column or "prompt") for row in rows]


def _lines(text: str) -> io.StringIO:
    """Splits at line ends only; `str.splitlines` would also split at U+2028 and form feeds."""
    return io.StringIO(text, newline=None)


def _json_lines(path: Path, text: str) -> Iterator[Row]:
    fix = "Each line must be one whole JSON object."
    for number, line in enumerate(_lines(text), start=1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deeply nested or too long")
            raise UserError(f"{path}, line {number}: bad JSON ({reason}). {fix}") from None
        if not isinstance(cells, dict):
            raise UserError(f"{path}, line {number}: this is a {type(cells).__name__}. {fix}")
        yield Row(path, number, cells)


def _csv(path: Path, text: str) -> Iterator[Row]:
    """Every cell stays text. The header line decides between commas, semicolons and tabs."""
    first_line = next((line for line in _lines(text) if line.strip()), "")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=first_line.count)
    if declared := re.fullmatch(r"sep=(.)\n", first_line):  # Excel's way to name the delimiter.
        delimiter, first_line = declared[1], ""
        text = text.replace(declared[0].rstrip("\n"), "", 1)
    padded = delimiter != "\t" and f"{delimiter} " in first_line
    reader = csv.reader(_lines(text), delimiter=delimiter, strict=True, skipinitialspace=padded)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = cells
                named = [name.strip().casefold() for name in header if name.strip()]
                if len(set(named)) < len(named):
                    raise UserError(f"{path}, line {line}: two columns have the same name. Rename one.")
            elif len(cells) != len(header):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. The first "
                    f"line must name the columns, and a cell that holds {delimiter!r} needs double quotes."
                )
            else:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    warn(
                        f"{path}: double quotes join lines {line} to {reader.line_num} into one row. If "
                        "they are separate rows, put that cell in quotes and double the quotes inside it."
                    )
                yield Row(path, line, dict(zip(header, cells, strict=True)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: bad CSV ({error}). Check the double quotes there.") from None
