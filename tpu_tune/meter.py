"""Shows how far long work has come: a bar in a terminal or notebook, and plain lines in a log."""

import importlib.util
import time
from typing import Self

import rich.console
import rich.progress

from tpu_tune.display import printable, quiet, say

_SECONDS_BETWEEN_LINES = 10


class Meter:
    def __init__(self, total: int, done: int = 0, logs_at_once: bool = False) -> None:
        # rich draws in a notebook only with ipywidgets, which Colab and Kaggle have.
        widgets = importlib.util.find_spec("ipywidgets") is not None
        console = rich.console.Console(stderr=True, force_jupyter=None if widgets else False)
        self._last_line = -float("inf") if logs_at_once else time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=quiet.is_set() or not (console.is_terminal or console.is_jupyter),
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, done: float, line: str, always: bool = False) -> None:
        self._bar.update(self._task, completed=done, description=printable(line))
        if self._bar.disable and (always or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            say(line)
