"""Shows a run's epoch, loss, learning rate, speed and time left, and in a notebook its loss curve."""

import collections
import math
import time
from collections.abc import Iterable
from typing import Any

from tpu_tune.checkpoints.runs.metrics_file import loss_curves
from tpu_tune.console.display import NotebookOutput, duration, in_notebook, say
from tpu_tune.console.progress_bar import ProgressBar

_DRAWING_SHARE = 0.01
"""Of the time. The loop queues no step while the curve is drawn."""


class Progress(ProgressBar):
    def __init__(self, done: int, steps: int, earlier: Iterable[dict[str, Any]]) -> None:
        super().__init__(steps, done, logs_at_once=True)
        self._steps = steps
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=20)
        self._curve = _LossCurve(earlier) if in_notebook() else None

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._curve:
            self._curve.draw()

    def update(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, seconds = metrics["step"], sum(m["seconds"] for m in self._recent)
        speed = sum(m["tokens"] for m in self._recent) / seconds
        left = (self._steps - step) * seconds / len(self._recent)
        parts = (
            f"step {step}/{self._steps}",
            f"epoch {metrics['epoch']:.2f}",
            f"loss {metrics['loss']:.4f}",
            f"lr {metrics['learning_rate']:.2e}",
            f"{speed:,.0f} tokens/s",
            f"{duration(left)} left",
        )
        self.show(step, "  ".join(parts), always=step == self._steps)
        if self._curve:
            self._curve.add(metrics)
        if "eval_loss" in metrics:
            say(f"Held-out loss after step {step}: {metrics['eval_loss']:.4f}")


class _LossCurve:
    def __init__(self, earlier: Iterable[dict[str, Any]]) -> None:
        self._lines, self._output, self._due = list(map(_losses, earlier)), NotebookOutput(), -math.inf

    def add(self, metrics: dict[str, Any]) -> None:
        self._lines.append(_losses(metrics))
        if time.monotonic() >= self._due:
            self.draw()

    def draw(self) -> None:
        from tpu_tune.console import charts

        started = time.monotonic()
        training, held_out = loss_curves(self._lines)
        if training[0]:
            curves = [charts.Curve(*training), charts.Curve(*held_out, dotted=True)]
            self._output.show(charts.lines("Loss", curves))
        self._due = started + min(30, (time.monotonic() - started) / _DRAWING_SHARE)


def _losses(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if name == "step" or name.endswith("loss")}
