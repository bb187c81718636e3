"""Shows the progress of long work: a bar in a terminal or notebook, and plain lines in a log."""

import html
import math
import time
from typing import Self

import rich.console
import rich.progress

from tpu_tune.console.display import NotebookOutput, in_notebook, printable, quiet, say

_SECONDS_BETWEEN_LOG_LINES = 10
_SECONDS_BETWEEN_NOTEBOOK_UPDATES = 0.5


class ProgressBar:
    """A context manager. With `logs_at_once`, a log gets the first line without the usual wait."""

    def __init__(self, total: int, done: int = 0, logs_at_once: bool = False) -> None:
        console = rich.console.Console(stderr=True, force_jupyter=False)
        self._total = total
        self._notebook = NotebookOutput() if in_notebook() else None
        self._in_terminal = console.is_terminal and not self._notebook and not quiet.is_set()
        self._last_shown = -math.inf if logs_at_once else time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not self._in_terminal,
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self._markup = ""

    def __enter__(self) -> Self:
        if self._in_terminal:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._in_terminal:
            self._bar.stop()
        if self._notebook and self._notebook.is_shown:
            self._notebook.show(self._markup)

    def show(self, done: float, line: str, always: bool = False) -> None:
        """A notebook or a log skips updates that come too soon, unless they are marked `always`."""
        if self._in_terminal:
            self._bar.update(self._task, completed=done, description=printable(line))
            return
        self._markup = f'<progress max="{self._total}" value="{done}"></progress> {html.escape(line)}'
        pause = _SECONDS_BETWEEN_NOTEBOOK_UPDATES if self._notebook else _SECONDS_BETWEEN_LOG_LINES
        if not always and time.monotonic() - self._last_shown < pause:
            return
        self._last_shown = time.monotonic()
        if self._notebook:
            self._notebook.show(self._markup)
        else:
            say(line)
