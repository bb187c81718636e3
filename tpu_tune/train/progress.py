"""Shows a run's loss, speed and time left."""

import collections
from typing import Any

from tpu_tune.display import duration, say
from tpu_tune.meter import Meter


class Progress(Meter):
    def __init__(self, done: int, steps: int) -> None:
        super().__init__(steps, done, logs_at_once=True)
        self._steps = steps
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=20)

    def update(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, seconds = metrics["step"], sum(m["seconds"] for m in self._recent)
        speed = sum(m["tokens"] for m in self._recent) / seconds
        left = (self._steps - step) * seconds / len(self._recent)
        line = f"step {step}/{self._steps}  loss {metrics['loss']:.4f}"
        self.show(step, f"{line}  {speed:,.0f} tokens/s  {duration(left)} left", always=step == self._steps)
        if "eval_loss" in metrics:
            say(f"Held-out loss after step {step}: {metrics['eval_loss']:.4f}")
