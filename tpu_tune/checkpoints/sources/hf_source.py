"""A model in Hugging Face's format."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpu_tune import families
from tpu_tune.checkpoints.formats import safetensors_files
from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor, are_equal
from tpu_tune.checkpoints.formats.quantized_tensors import FIELD, QuantizedTensor, StoredQuantization
from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.checkpoints.sources.source import Source
from tpu_tune.data.tokenization import tokenizer
from tpu_tune.errors import UserError
from tpu_tune.families.common.hf import HfFamily
from tpu_tune.model.weight_table import EMBEDDINGS, HEAD, weights

_TOKENIZER_FILES = (*tokenizer.FILES, "generation_config.json")
_IMAGE_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


class HfSource(Source):
    """As in transformers, a head that the config ties is untied if the files hold one of its own."""

    def __init__(
        self, location: Location, config: dict[str, Any], config_location: Location, is_untied: bool = False
    ) -> None:
        """`is_untied` says that the files are known to hold such a head, even if they are not downloaded."""
        super().__init__(location, config, config_location)
        self.quantization = StoredQuantization.of(config, self.name)
        self._family, self.model_config, self.dropouts = families.recognize(self._plain_config, self.name)
        self.needs_start_token = self._family.needs_start_token
        self._spare = self._family.spare(self.model_config)
        with_head = dataclasses.replace(self.model_config, tied_head=False)
        self._embeddings, self._head = (
            f"{self._family.module(weights(with_head)[path])}.weight" for path in (EMBEDDINGS, HEAD)
        )
        if self.model_config.tied_head and (is_untied or self._has_own_head(self._downloaded_tensors())):
            self.model_config = with_head
            self.config = untied(config)
            self.is_untied = True
        self.storage = self._family.storage(self.model_config)

    def as_hf(self) -> tuple[HfFamily, dict[str, Any]]:
        return self._family, self._plain_config

    @property
    def _plain_config(self) -> dict[str, Any]:
        """That of the dequantized model."""
        return {
            name: value for name, value in self.config.items() if not (self.quantization and name == FIELD)
        }

    @functools.cached_property
    def tokenizer_files(self) -> list[Path]:
        image_files = _IMAGE_FILES if self._family.carried else ()
        return self.config_location.files(_TOKENIZER_FILES + image_files)

    @property
    def hf_tokenizer_files(self) -> list[Path]:
        return self.tokenizer_files

    def untuned_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        if prefixes := self._family.carried:
            yield from ((name, t.map()) for name, t in self.tensors.items() if name.startswith(prefixes))

    def spare_tensors(self, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
        """Those of `HfFamily.spare`, as they are stored, or in `dtype` if that is quantized.

        A model in memory whose files are gone does without them.
        """
        try:
            stored = self.tensors if self._spare else {}
        except (UserError, OSError):
            return
        for name, tensor in stored.items():
            if name.startswith(self._spare):
                is_quantized = isinstance(tensor, QuantizedTensor)
                yield name, np.asarray(tensor.map(), jnp.dtype(dtype) if is_quantized else None, order="C")

    def _list_tensors(self) -> dict[str, MappedTensor]:
        found, family = self._tensors_in(self.location), self._family
        if family.split_experts and any(
            ".experts.0." in name and family.loaded_body in name for name in found
        ):
            split = dataclasses.replace(family, tensors={**family.tensors, **family.split_experts})
            self.storage = split.storage(self.model_config)
        if not self.model_config.tied_head:
            if self._head not in found and self._embeddings in found:
                raise UserError(
                    f"{self.name} lacks the tensor {self._head}. If the model uses its embeddings as its "
                    "head, set tie_word_embeddings to true in its config.json. If not, get its weights again."
                )
            return found
        if self._has_own_head(found):
            raise UserError(
                f"The config.json of {self.name} ties its head to its embeddings, but the weights that have "
                "just arrived hold a head of their own. Run the same command again, and it takes that head."
            )
        if self._head in found and self._embeddings not in found:  # Either name may hold a tied table.
            found[self._embeddings] = found.pop(self._head)
        return found

    def _downloaded_tensors(self) -> dict[str, MappedTensor]:
        """Nothing is fetched for this. Missing or damaged weights are reported when they are read."""
        with contextlib.suppress(UserError):
            return self._tensors_in(Location(str(self.location.folder)))
        return {}

    def _tensors_in(self, location: Location) -> dict[str, MappedTensor]:
        files = location.weight_files(safetensors_files.SINGLE, safetensors_files.INDEX)
        found = {
            name: tensor for file in files for name, tensor in safetensors_files.list_tensors(file).items()
        }
        if self.quantization:
            found = self.quantization.dequantizing(found)
        return {self._name_in_files(name): tensor for name, tensor in found.items()}

    def _has_own_head(self, found: dict[str, MappedTensor]) -> bool:
        has_both = self._head in found and self._embeddings in found
        return has_both and not are_equal(found[self._head], found[self._embeddings])

    def _name_in_files(self, name: str) -> str:
        """Some tools save a multimodal model under the names that it has once it is loaded."""
        stored, loaded = self._family.loaded_as
        if not loaded:
            return self._family.with_own_body(name)
        if name.startswith(loaded):
            return stored + name.removeprefix(loaded)
        if name.startswith("lm_head"):
            return f"language_model.{name}"
        return name.removeprefix("model.")

    def _may_be_unused(self, name: str) -> bool:
        """Old files store the rotary frequencies, and some store a tied head a second time."""
        if name == self._head:
            return True
        return name.endswith("rotary_emb.inv_freq") or name.startswith(self._family.carried + self._spare)


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """`config` with its head untied, or tools that go by the config alone would leave the head out."""
    towers = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | towers | {"tie_word_embeddings": False}
