"""A model in Hugging Face's format."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpu_tune import families
from tpu_tune.data import tokenizer
from tpu_tune.families.family import Family
from tpu_tune.weights import tensor_files
from tpu_tune.weights.location import Location
from tpu_tune.weights.source import Source
from tpu_tune.weights.tensor_files import Tensor

_COMPANIONS = (*tokenizer.FILES, "generation_config.json")
_FOR_IMAGES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")


class HfSource(Source):
    def __init__(self, location: Location, config: dict[str, Any], configs: Location) -> None:
        super().__init__(location, config, configs)
        self._family, self.spec, self.dropouts = families.recognize(config, self.name)
        self.storage = self._family.storage(self.spec)

    def as_hf(self) -> tuple[Family, dict[str, Any]]:
        return self._family, self.config

    @functools.cached_property
    def tokenizer_files(self) -> list[Path]:
        return self.configs.files(_COMPANIONS + _FOR_IMAGES * bool(self._family.carried))

    @property
    def companions(self) -> list[Path]:
        return self.tokenizer_files

    def carried(self) -> Iterator[tuple[str, np.ndarray]]:
        if prefixes := self._family.carried:
            yield from ((name, t.map()) for name, t in self.tensors.items() if name.startswith(prefixes))

    def _list_tensors(self) -> dict[str, Tensor]:
        files = self.location.weight_files(tensor_files.SINGLE, tensor_files.INDEX)
        found = {name: tensor for file in files for name, tensor in tensor_files.list_tensors(file).items()}
        return {self._published(name): tensor for name, tensor in found.items()}

    def _published(self, name: str) -> str:
        """Some tools save a multimodal model under the names that it has once it is loaded."""
        stored, loaded = self._family.loaded_as
        if not loaded:
            return name
        if name.startswith(loaded):
            return stored + name.removeprefix(loaded)
        return f"language_model.{name}" if name.startswith("lm_head") else name.removeprefix("model.")

    def _may_be_unused(self, name: str, found: dict[str, Tensor]) -> bool:
        """Old files store the rotary frequencies, and some store a tied head a second time."""
        if name.endswith("lm_head.weight"):
            return np.array_equal(found[name].map(), found[self.storage[0].names(0)[0]].map())
        return name.endswith("rotary_emb.inv_freq") or name.startswith(self._family.carried)
