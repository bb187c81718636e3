"""Messages and tables for people. Text from users and files is never read as markup or terminal codes."""

import contextlib
import html
import io
import os
import re
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.cells
import rich.console
import rich.table
import rich.text

from tpu_tune.console.spelling import COMMAND, SHELL_WORD, for_the_caller
from tpu_tune.errors import shortened

WIDTH = 100
"""Of the terminal that every table fits."""

_GAP = 2
_FLAG_BEFORE_VALUE = r"(?:--[a-z-]+ (?!--))?"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with control characters, other than tab and newline, spelled out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


quiet = threading.Event()
"""Set on every host but the first, which speaks for all."""


def say(message: object) -> None:
    """Reports progress on stderr, which leaves stdout to results."""
    if sys.stderr and not quiet.is_set():
        with contextlib.suppress(OSError):  # A lost terminal or a full disk must not keep a run from saving.
            print(printable(for_the_caller(shortened(str(message)))), file=sys.stderr, flush=True)


def in_notebook() -> bool:
    """Whether someone can see HTML here. Of a saved version that Kaggle runs, they see only the log."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    is_saved = os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"
    return hasattr(shell, "kernel") and not is_saved and not quiet.is_set()


class Output:
    """A place in a notebook's cell for HTML, which is replaced each time."""

    def __init__(self) -> None:
        self._handle: Any = None

    @property
    def is_shown(self) -> bool:
        return self._handle is not None

    def show(self, markup: str) -> None:
        from IPython.display import display

        content = {"text/html": markup}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = display(content, raw=True, display_id=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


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
    """Narrows the widest columns until all fit. Names and numbers stay whole for as long as they can."""

    def widest(column: Sequence[str], piece: str) -> int:
        lengths = (rich.cells.cell_len(found) for cell in column for found in re.findall(piece, cell))
        return min(max(lengths, default=1), WIDTH)

    columns = list(zip(*rows, strict=True))
    widths = [widest(column, r".+") for column in columns]
    words = [widest(column, r"(?:^ +)?\S+") for column in columns]
    room = WIDTH - _GAP * (len(columns) - 1)
    if sum(words) > room:  # Some must be cut, so no column is squeezed for their sake.
        words = widths.copy()
    while sum(widths) > room:
        with_slack = [c for c in range(len(columns)) if widths[c] > words[c]]
        widths[max(with_slack or range(len(columns)), key=widths.__getitem__)] -= 1
    return widths


def _wrapped(note: str) -> str:
    """In lines that fit. Paths and shell commands can still be copied, and a flag keeps its value."""
    note = printable(note)
    if rich.cells.cell_len(note) <= WIDTH:
        return note
    if note.startswith("tpu-tune train --"):
        arguments = re.findall(rf"{_FLAG_BEFORE_VALUE}{SHELL_WORD}", note)
        return " \\\n".join(_lines(arguments, WIDTH - 2))
    words = re.findall(rf"`?{COMMAND}\S*|{_FLAG_BEFORE_VALUE}\S+", shortened(note))
    return "\n".join(_lines(words, WIDTH))


def _lines(words: Sequence[str], width: int) -> list[str]:
    lines = list(words[:1])
    for word in words[1:]:
        if rich.cells.cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return lines


class ShownAsTable:
    """Gives a result its text and notebook forms, from its `table`, or from several `tables`."""

    def table(self) -> Table:
        raise NotImplementedError

    def tables(self) -> Sequence[Table]:
        return [self.table()]

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.tables()))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables())
