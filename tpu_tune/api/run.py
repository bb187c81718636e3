"""The result of `finetune`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tpu_tune.api.exporting import export
from tpu_tune.model.decoder import Decoder
from tpu_tune.parsing import PathLike
from tpu_tune.train.run_folder import RunFolder


class Run:
    """`path` is its folder: a `Path`, or text for gs://. `finished` is false if `max_time` stopped it."""

    def __init__(self, folder: RunFolder, model: Callable[[], Decoder], finished: bool) -> None:
        self.path: Any = folder.place.path or folder.place.name
        self._folder, self._model, self.finished = folder, model, finished

    @cached_property
    def model(self) -> Decoder:
        """The tuned model, as `tpu_tune.load` gives it."""
        return self._model()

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

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"
