"""The result of `finetune`."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax

from tpu_tune.api.device_memory import release_on_demand
from tpu_tune.api.exporting import export
from tpu_tune.api.keras.causal_lm import CausalLM
from tpu_tune.checkpoints.loading import load_weights
from tpu_tune.checkpoints.opening import detached, open_run
from tpu_tune.checkpoints.runs.run_folder import RunFolder
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.parsing import PathLike
from tpu_tune.model.variables import lay_out
from tpu_tune.model.weight import Params
from tpu_tune.model.weight_table import weights
from tpu_tune.train.step import Job

if TYPE_CHECKING:
    from tpu_tune.api.reporting import Report


class Run:
    """`path` is its folder: a `Path`, or text for gs://. `finished` is false if `max_time` stopped it."""

    def __init__(
        self,
        folder: RunFolder,
        job: Job,
        source: Source | None,
        weights: Params,
        only_in_folder: set[str],
        finished: bool,
    ) -> None:
        """What `weights` lack is loaded from `source` or `folder`, which alone has those `only_in_folder`."""
        self.path: Any = folder.place.path or folder.place.name
        self.finished = finished
        self._folder, self._job, self._source = folder, job, source
        self._weights, self._only_in_folder = weights, only_in_folder
        # The weights belong to the run as it is now, whatever becomes of its folder.
        self._stored = self._open() if weights else None
        release_on_demand(self, Run._leave_devices)

    @cached_property
    def model(self) -> CausalLM:
        """The tuned model, as `tpu_tune.load` gives it."""
        stored = self._stored = self._stored or self._open()
        config, layout = stored.model_config, self._job.layout
        execution = dataclasses.replace(self._job.for_inference, pipeline=None)
        if self._job.execution.pipeline:
            layout = lay_out(config, layout.rules, layout.mesh, execution.dtype, training=False)
        multi_token = [
            path for path, weight in weights(self._job.model_config).items() if weight.is_multi_token
        ]
        wanted = {path: like for path, like in layout.arrays.items() if path not in multi_token}
        held = wanted.keys() & self._weights.keys()
        params = {path: jax.device_put(self._weights[path], wanted[path].sharding) for path in sorted(held)}
        params |= load_weights(
            stored, config, {path: like for path, like in wanted.items() if path not in held}
        )
        return CausalLM(stored, execution, {path: params[path] for path in wanted})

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

    def _open(self) -> StoredModel:
        return detached(open_run(self._folder, source=self._source))

    def _leave_devices(self) -> None:
        """Some weights wait on the host, since the folder may move on. The rest can be loaded again."""
        model = vars(self).pop("model", None)
        weights = self._weights if model is None else model._params()
        kept = {path: array for path, array in weights.items() if path in self._only_in_folder}
        self._weights = jax.device_get(kept)
