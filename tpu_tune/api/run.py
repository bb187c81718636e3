"""The result of `finetune`."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax

from tpu_tune.api.device_memory import on_demand
from tpu_tune.api.exporting import export
from tpu_tune.api.keras_model import Decoder
from tpu_tune.checkpoints.runs.run_folder import RunFolder
from tpu_tune.config.parsing import PathLike
from tpu_tune.model.block import Params

if TYPE_CHECKING:
    from tpu_tune.api.reporting import Report


class Run:
    """`path` is its folder: a `Path`, or text for gs://. `finished` is false if `max_time` stopped it."""

    def __init__(
        self,
        folder: RunFolder,
        model: Callable[[Params], Decoder],
        weights: Params,
        kept: set[str],
        finished: bool,
    ) -> None:
        """`model` loads whatever `weights` lack. Those in `kept` could be loaded only from `folder`."""
        self.path: Any = folder.place.path or folder.place.name
        self._folder, self._model, self.finished = folder, model, finished
        self._weights, self._kept = weights, kept
        on_demand(self, Run._leave_devices)

    @cached_property
    def model(self) -> Decoder:
        """The tuned model, as `tpu_tune.load` gives it."""
        return self._model(self._weights)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, one for each step."""
        return list(self._folder.metrics())

    def generate(self, prompts: Any, **settings: Any) -> Any:
        """The completion of a prompt, or a list of them for a list. See `model.generate`."""
        return self.model.generate(prompts, **settings)

    def export(self, output: PathLike, **settings: Any) -> Any:
        """Writes the model for other tools. See `tpu_tune.export`."""
        return export(self.path, output, **settings)

    def report(self, **settings: Any) -> "Report":
        """Writes report.html in the run's folder. See `tpu_tune.report`."""
        from tpu_tune.api.reporting import report  # It brings matplotlib.

        return report(self.path, **settings)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _leave_devices(self) -> None:
        """Some weights wait on the host, since the folder may move on. The rest can be loaded again."""
        model = vars(self).pop("model", None)
        weights = self._weights if model is None else model._params()
        self._weights = jax.device_get({path: a for path, a in weights.items() if path in self._kept})
