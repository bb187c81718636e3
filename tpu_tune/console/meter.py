"""Shows how far long work has come: a bar in a terminal or notebook, and plain lines in a log."""

import html
import time
from typing import Self

import rich.console
import rich.progress

from tpu_tune.console.display import Output, in_notebook, printable, quiet, say

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_UPDATES = 0.5


class Meter:
    def __init__(self, total: int, done: int = 0, logs_at_once: bool = False) -> None:
        console = rich.console.Console(stderr=True, force_jupyter=False)
        self._total, self._output = total, Output() if in_notebook() else None
        self._last_line = -float("inf") if logs_at_once else time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=quiet.is_set() or in_notebook() or not console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self._markup = ""

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._output and self._output.is_shown:
            self._output.show(self._markup)

    def show(self, done: float, line: str, always: bool = False) -> None:
        self._bar.update(self._task, completed=done, description=printable(line))
        self._markup = f'<progress max="{self._total}" value="{done}"></progress> {html.escape(line)}'
        pause = _SECONDS_BETWEEN_UPDATES if self._output else _SECONDS_BETWEEN_LINES
        if self._bar.disable and (always or time.monotonic() - self._last_line >= pause):
            self._last_line = time.monotonic()
            self._output.show(self._markup) if self._output else say(line)
