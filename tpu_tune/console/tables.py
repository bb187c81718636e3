"""Tables, as plain text for a terminal and as HTML for a notebook."""

import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.box
import rich.cells
import rich.console
import rich.table
import rich.text

from tpu_tune.console.display import printable
from tpu_tune.console.spelling import COMMAND, SHELL_WORD, for_the_caller
from tpu_tune.errors import shortened

WIDTH = 100
"""The columns of the terminal that every table fits."""

_GAP = 2
_LINE = r".+"
_INDENTED_WORD = r"(?:^ +)?\S+"
_FLAG_BEFORE_VALUE = r"(?:--[a-z-]+ (?!--))?"


@dataclass(frozen=True)
class Table:
    """A titled table with notes under it, as plain text or as HTML for a notebook.

    The notes explain every heading that does not explain itself.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        notes = [_wrapped(for_the_caller(note)) for note in self.notes]
        return "\n".join([_wrapped(self.title), *self._grid(), *notes])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            style = "text-align:left;white-space:pre-wrap"
            inner = "".join(f'<{tag} style="{style}">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{inner}</tr>"

        body = line("th", self.header) + "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<p>{html.escape(for_the_caller(note))}</p>" for note in self.notes)
        return f"<p><b>{html.escape(self.title)}</b></p><table>{body}</table>{notes}"

    def _grid(self) -> list[str]:
        if not self.rows:
            return []
        rows = [[printable(shortened(cell)).expandtabs() for cell in row] for row in self.rows]
        table = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0)
        )
        for heading, width in zip(self.header, _column_widths([self.header, *rows]), strict=True):
            table.add_column(rich.text.Text(heading), width=width, overflow="fold")
        for row in rows:
            table.add_row(*map(rich.text.Text, row))
        out = io.StringIO()
        rich.console.Console(file=out, width=2 * WIDTH, color_system=None, force_jupyter=False).print(table)
        return [line.rstrip() for line in out.getvalue().splitlines()]


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """Shrinks the widest columns until all fit. Names and numbers stay whole for as long as they can."""

    def longest(column: Sequence[str], pattern: str) -> int:
        lengths = (rich.cells.cell_len(found) for cell in column for found in re.findall(pattern, cell))
        return min(max(lengths, default=1), WIDTH)

    columns = list(zip(*rows, strict=True))
    widths = [longest(column, _LINE) for column in columns]
    word_widths = [longest(column, _INDENTED_WORD) for column in columns]
    room = WIDTH - _GAP * (len(columns) - 1)
    if sum(word_widths) > room:  # Some words must be cut anyway, so no column is squeezed to save them.
        word_widths = widths.copy()
    indices = range(len(columns))
    while sum(widths) > room:
        can_wrap = [index for index in indices if widths[index] > word_widths[index]]
        widest = max(can_wrap or indices, key=lambda index: widths[index])
        widths[widest] -= 1
    return widths


def _wrapped(note: str) -> str:
    """`note` in lines that fit. Paths and shell commands can still be copied, and a flag keeps its value."""
    note = printable(note)
    if rich.cells.cell_len(note) <= WIDTH:
        return note
    if note.startswith("tpu-tune train --"):
        arguments = re.findall(rf"{_FLAG_BEFORE_VALUE}{SHELL_WORD}", note)
        return " \\\n".join(_lines(arguments, WIDTH - 2))
    words = re.findall(rf"`?{COMMAND}\S*|{_FLAG_BEFORE_VALUE}\S+", shortened(note))
    return "\n".join(_lines(words, WIDTH))


def _lines(words: Sequence[str], width: int) -> list[str]:
    """Fills lines with `words`, which may hold spaces, and indents all but the first line."""
    lines = list(words[:1])
    for word in words[1:]:
        if rich.cells.cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return lines


class ShownAsTable:
    """A base class that gives a result its text and notebook forms, from its `table` or `tables`."""

    def table(self) -> Table:
        raise NotImplementedError

    def tables(self) -> Sequence[Table]:
        return [self.table()]

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.tables()))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables())
