"""A run's folder: `config.yaml` and `metrics.jsonl`. docs/runs.md gives the format."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tpu_tune.data.templates import Prompting
from tpu_tune.errors import UserError
from tpu_tune.files import read_yaml, user_path
from tpu_tune.parsing import as_config, parse
from tpu_tune.settings import TrainSettings

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Record(Prompting):
    """What a run was made from, and how it writes chats, beyond its settings."""

    source: str
    """The pretrained model underneath: a Hub id, a Kaggle handle, a folder, or `RunFolder.OWN_SOURCE`."""
    revision: str | None
    source_sha256: str | None = None
    base_step: int | None
    """The step of the fully tuned checkpoint in `base/` that this run's adapters sit on, if any."""
    data_sha256: str

    @property
    def prompting(self) -> Prompting:
        return Prompting(**{name: getattr(self, name) for name in Prompting.__dataclass_fields__})


class RunFolder:
    OWN_SOURCE = "./source"
    """A model that was given in memory is kept in the run."""

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path).resolve()
        self._config, self._metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.base, self.source = self.path / "base", self.path / self.OWN_SOURCE

    def exists(self) -> bool:
        # Not parsed, since a model's folder may hold another tool's config.yaml that is not safe YAML.
        return self._config.is_file() and bool(
            re.search(rb"(?m)^\W*format_version:", self._config.read_bytes())
        )

    def require_usable(self) -> None:
        """Refuses a place that holds something other than a run."""
        if self.path.exists() and not self.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UserError(f"{self.path} is neither empty nor a run's folder. Choose another --output.")

    def read(self) -> tuple[TrainSettings, Record]:
        if not self.exists():
            raise UserError(f"{self.path} is not a run's folder. Give the --output of a train command.")
        stored = read_yaml(self._config)
        if stored.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{self._config} has format version {stored.get('format_version')}, and this tpu-tune reads "
                f"version {FORMAT_VERSION}. Upgrade tpu-tune."
            )
        try:
            record = Record(**stored["record"])
        except (KeyError, TypeError):
            raise UserError(f"The 'record' in {self._config} is damaged. Restore that file.") from None
        return parse(TrainSettings, {}, self._config), record

    def start(self, settings: TrainSettings, record: Record, step: int) -> None:
        """Writes the config, and forgets the metrics of steps after `step`, which will run again."""
        config = {
            "format_version": FORMAT_VERSION,
            **as_config(settings),
            "record": dataclasses.asdict(record),
        }
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            _replace(self._config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            _replace(
                self._metrics, "".join(json.dumps(m) + "\n" for m in self.metrics() if m["step"] <= step)
            )
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --output."
            ) from None

    def metrics(self) -> list[dict[str, Any]]:
        text = self._metrics.read_text(encoding="utf-8") if self._metrics.is_file() else ""
        try:  # What follows the last line end is a line that a crash cut short.
            return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
        except ValueError:
            raise UserError(f"{self._metrics} has a line that is not JSON. Remove that line.") from None

    def log(self, metrics: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
