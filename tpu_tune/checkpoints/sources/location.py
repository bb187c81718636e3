"""Where a model's files are: a folder, a bucket, the Hugging Face Hub or Kaggle.

They are fetched as they are needed.
"""

from collections.abc import Sequence
from pathlib import Path

from tpu_tune.checkpoints.sources import hub, kaggle
from tpu_tune.data.tokenization.tokenizer import VOCABULARIES
from tpu_tune.errors import UserError
from tpu_tune.storage import buckets
from tpu_tune.storage.files import read_json, user_path
from tpu_tune.storage.places import Mirror

ADAPTER_CONFIG = "adapter_config.json"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pkl", ".ckpt")


class Location:
    """`folder` holds the files that have been fetched. `name` and `revision` find the same files again."""

    def __init__(self, name: str, revision: str | None = None, tokenizer_suffices: bool = False) -> None:
        """It must hold a model's or an adapter's config, or with `tokenizer_suffices` a vocabulary."""
        path, substitutes = user_path(name), VOCABULARIES if tokenizer_suffices else ()
        self.revision: str | None = None
        self._download: hub.HubDownload | kaggle.KaggleDownload | Mirror | None = None
        if path.is_dir():
            self.folder = path.resolve()
            self.name = str(self.folder)
            if not (self.is_adapter or self.files(["config.json", *substitutes])):
                raise UserError(f"{name} has no config.json. Give a model's folder or a run's folder.")
        elif buckets.is_bucket(name):
            self._download = Mirror(name)
            self.name, self.folder = self._download.name, self._download.folder
            if not (self.files(["config.json", ADAPTER_CONFIG]) or self.files(substitutes)):
                raise UserError(f"{name} has no config.json. Give a model's folder or a run's folder.")
        elif path.exists() or name.startswith(("/", ".", "~")):
            raise UserError(
                f"The model folder {name} does not exist. Give the folder that holds config.json."
            )
        elif kaggle.is_named(name):
            self._download = kaggle.KaggleDownload(name if "/" in name else kaggle.preset_handle(name))
            self.name, self.folder = self._download.name, self._download.folder
        else:
            self._download = hub.HubDownload(name, revision, substitutes)
            self.name, self.folder = self._download.name, self._download.folder
            self.revision = self._download.revision

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    def files(self, names: Sequence[str]) -> list[Path]:
        """Those of `names` that the model has."""
        if self._download:
            self._download.fetch(names)
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    def missing(self, message: str) -> UserError:
        """The error for a file that `files` did not give, which the network may be to blame for."""
        if self._download and self._download.offline:
            return self._download.offline
        return UserError(message)

    def required(self, names: Sequence[str]) -> list[Path]:
        found = self.files(names)
        for name in names:
            if self.folder / name not in found:
                raise self.missing(f"{self.folder / name} is missing. Download or copy the model again.")
        return found

    def weight_files(self, single: str, index: str) -> list[Path]:
        """The one file of weights, or else the shards that an index names."""
        if found := self.files([single]):
            return found
        if not self.files([index]):
            raise self._no_weights(single, index)
        weight_map = read_json(self.folder / index).get("weight_map")
        names: set[str] = set()
        for entry in weight_map.values() if isinstance(weight_map, dict) else ():
            names.update(map(str, entry if isinstance(entry, list) else [entry]))  # Keras writes lists.
        suffix = Path(single).suffix
        if not names or any(Path(name).name != name or Path(name).suffix != suffix for name in names):
            raise UserError(f"{self.folder / index} must map tensors to {suffix} files in its own folder.")
        return self.required(sorted(names))

    def _no_weights(self, single: str, index: str) -> UserError:
        if not single.endswith(".safetensors"):
            return self.missing(
                f"{self.name} has neither {single} nor {index}. Download or copy the preset again."
            )
        pickles = (file.name for file in self.folder.iterdir() if file.suffix in _PICKLE_SUFFIXES)
        example = min(pickles, default="pytorch_model.bin")
        return self.missing(
            f"{self.name} has no {single}. tpu-tune never opens pickles such as {example}: if you trust one, "
            "load it in the library that wrote it, and save it again with save_pretrained."
        )
