"""Shows a run's loss, speed and time left: a bar in a terminal or notebook, and plain lines in a log."""

import collections
import importlib.util
import time
from types import TracebackType
from typing import Any

import rich.console
import rich.progress

from tpu_tune.display import duration, say

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, done: int, steps: int) -> None:
        # rich draws in a notebook only with ipywidgets, which Colab and Kaggle have.
        widgets = importlib.util.find_spec("ipywidgets") is not None
        console = rich.console.Console(stderr=True, force_jupyter=None if widgets else False)
        self._steps = steps
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=20)
        self._last_line = -float("inf")
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task = self._bar.add_task("starting", total=steps, completed=done)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, seconds = metrics["step"], sum(m["seconds"] for m in self._recent)
        speed = sum(m["tokens"] for m in self._recent) / seconds
        left = (self._steps - step) * seconds / len(self._recent)
        line = f"step {step}/{self._steps}  loss {metrics['loss']:.4f}"
        line += f"  {speed:,.0f} tokens/s  {duration(left)} left"
        self._bar.update(self._task, completed=step, description=line)
        due = step == self._steps or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._bar.disable and due:
            self._last_line = time.monotonic()
            say(line)
        if "eval_loss" in metrics:
            say(f"Held-out loss after step {step}: {metrics['eval_loss']:.4f}")
