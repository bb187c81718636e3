"""A run's files with a line of JSON for each step. The first host alone writes them."""

import contextlib
import json
import math
import operator
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from tpu_tune.errors import UserError
from tpu_tune.sharding import hosts
from tpu_tune.storage.places import Place

Series = tuple[list[int], list[float]]
"""Steps, and a value for each."""

_SECONDS_BETWEEN_UPLOADS = 120


def read_metrics(file: Place) -> Iterator[dict[str, Any]]:
    for line in (file.read() or b"").split(b"\n")[:-1]:  # After the last line end, a crash cut a line short.
        try:
            if line.strip(b"\0 \r"):  # A power cut can leave zeros.
                metrics = json.loads(line.lstrip(b"\0"))
                yield metrics | {"step": operator.index(metrics["step"])}
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{file} has a line that is not JSON with a step. Remove that line.") from None


def series(metrics: Iterable[dict[str, Any]], name: str) -> Series:
    """Of the steps at which this metric is a finite number."""
    lines = [m for m in metrics if isinstance(m.get(name), int | float) and math.isfinite(m[name])]
    return [line["step"] for line in lines], [line[name] for line in lines]


def loss_curves(metrics: Sequence[dict[str, Any]]) -> tuple[Series, Series]:
    """The training loss, and the held-out loss from step 0."""
    first, (steps, losses) = series(metrics, "initial_eval_loss")[1], series(metrics, "eval_loss")
    return series(metrics, "loss"), ([0] * len(first) + steps, first + losses)


def as_lines(metrics: Iterable[dict[str, Any]]) -> bytes:
    """JSON has no NaN, so such a value is null."""
    finite = (
        {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in line.items()
        }
        for line in metrics
    )
    return "".join(json.dumps(line) + "\n" for line in finite).encode()


class MetricsFile:
    """A bucket cannot append, so its file grows here and goes up whole from time to time."""

    def __init__(self, file: Place) -> None:
        self._file, self._stack, self._synced = file, contextlib.ExitStack(), time.monotonic()
        self._local = file.path

    def __enter__(self) -> Self:
        if not hosts.is_first():
            self._local = None
        elif not self._local:
            self._local = Path(self._stack.enter_context(tempfile.TemporaryDirectory())) / "metrics.jsonl"
            self._local.write_bytes(self._file.read() or b"")
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def add(self, metrics: dict[str, Any]) -> None:
        if self._local:
            with self._explained(), self._local.open("ab") as file:
                file.write(as_lines([metrics]))
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_UPLOADS:
                self.sync()

    def sync(self) -> None:
        """Makes the lines so far outlast this machine."""
        if self._local and not self._file.path:
            Place(str(self._local)).copy_file(self._file)
        elif self._local:
            with self._explained(), self._local.open("ab") as file:
                os.fsync(file.fileno())
        self._synced = time.monotonic()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write {self._local}: {error.strerror}. Free some space, and the same command goes "
                "on from the last checkpoint."
            ) from None
