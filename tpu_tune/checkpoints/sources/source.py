"""A pretrained model in any format.

Opening one reads only its config. The tokenizer and the weights are fetched when first used.
"""

import abc
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor, StackedExperts
from tpu_tune.checkpoints.formats.quantized_tensors import LazyPart, QuantizedTensor, StoredQuantization
from tpu_tune.checkpoints.sources.location import Location
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.tokenization.tokenizer import VOCABULARIES, Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.hf import HfFamily
from tpu_tune.families.common.stored_tensors import StoredTensor
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Weight
from tpu_tune.storage.files import read_json


class Source(abc.ABC):
    model_config: ModelConfig
    storage: list[StoredTensor]
    """How this format names and shapes the model's weights."""
    dropouts: list[str]
    """The config's dropout rates, which training does not apply."""
    chat: bool | None = None
    """Whether prompts are chat messages. None leaves that to whether there is a template."""
    expected_fingerprint: str | None = None
    """Set for a run's source, whose weights must be those that the run started from."""
    is_untied: bool = False
    """Whether it has a head of its own, although its config.json ties that to the embeddings."""
    needs_start_token: bool = False
    """See `HfFamily.needs_start_token`."""
    quantization: StoredQuantization | None = None
    """How its files are quantized. Its weights are read dequantized."""

    def __init__(self, location: Location, config: dict[str, Any], config_location: Location) -> None:
        self.location, self.config, self.name = location, config, location.name
        self.config_location = config_location
        """Where the config and the tokenizer are read: with the weights, or in a run's copy of them."""

    @abc.abstractmethod
    def as_hf(self) -> tuple[HfFamily, dict[str, Any]]:
        """The family that holds this model for transformers, and its config.json."""

    @property
    @abc.abstractmethod
    def hf_tokenizer_files(self) -> list[Path]:
        """The tokenizer's files and the generation config, in Hugging Face's form and in one folder."""

    @property
    @abc.abstractmethod
    def tokenizer_files(self) -> list[Path]:
        """What the `hf_tokenizer_files` are made from, in the model's own form."""

    @abc.abstractmethod
    def untuned_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors that are not tuned, such as a vision tower's, in Hugging Face's form."""

    @abc.abstractmethod
    def _list_tensors(self) -> dict[str, MappedTensor]:
        """Fetches the weight files, and lists what they hold."""

    @abc.abstractmethod
    def _may_be_unused(self, name: str) -> bool:
        """Whether the files may hold this tensor although the model has no weight for it."""

    @functools.cached_property
    def small_files(self) -> dict[str, bytes]:
        """The content of every file that is read, apart from the weights, by its path in the model."""
        folder = self.config_location.folder
        files = [folder / "config.json", *self.tokenizer_files]
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}

    def optional_config(self, name: str) -> ConfigReader:
        """The fields in the `tokenizer_files`' JSON file of this name, or none if there is no such file."""
        file = self.config_location.folder / name
        return ConfigReader(read_json(file) if file in self.tokenizer_files else {}, f"{name} of {self.name}")

    @property
    def has_tokenizer(self) -> bool:
        return any(file.name in VOCABULARIES for file in self.hf_tokenizer_files)

    def tokenizer(self, prompting: Prompting, vocab: int | None = None) -> Tokenizer:
        """`vocab` is for a model whose tables have been resized."""
        if not self.has_tokenizer:
            raise self.config_location.missing(
                f"{self.config_location.name} has no tokenizer.json. Add its tokenizer, or give input_ids."
            )
        if prompting.chat is None:
            prompting = dataclasses.replace(prompting, chat=self.chat)
        vocab = vocab or self.model_config.vocab
        return Tokenizer(
            self.hf_tokenizer_files[0].parent, self.end_ids, vocab, prompting, self.needs_start_token
        )

    @property
    def generation_config(self) -> dict[str, Any]:
        """The model's own, or else the token ids in its config."""
        for file in self.hf_tokenizer_files:
            if file.name == "generation_config.json":
                return read_json(file)
        return self._token_ids

    @property
    def _token_ids(self) -> dict[str, Any]:
        """A multimodal model may have them only in its `text_config`."""
        return {
            name: config[name]
            for config in (self.config.get("text_config") or {}, self.config)
            for name in ("bos_token_id", "eos_token_id", "pad_token_id")
            if config.get(name) is not None
        }

    @property
    def end_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self._token_ids.get("eos_token_id"))
        return [i for i in (ids if isinstance(ids, list) else [ids]) if type(i) is int]

    @property
    def dtype(self) -> str:
        """The type that the embeddings are stored in."""
        return self.tensors[self.storage[0].names(0)[0]].dtype.name

    @property
    def fingerprint(self) -> str:
        """A digest of the weights that does not depend on their path, from a few samples of every tensor."""
        return _fingerprint(self.tensors)

    def read(self, weight: Weight) -> Iterator[Any]:
        """The weight of each layer in turn, or the one array of a weight that is not stacked."""
        found = self.tensors  # First, since the files may settle the `storage`.
        stored, own = next((s, part) for s in self.storage for part in s.parts if part.path == weight.path)
        for layer in stored.layers:
            tensors = [found[name] for name in stored.names(layer)]
            if stored.one_per_expert:
                yield StackedExperts(tensors)
            elif isinstance(tensors[0], QuantizedTensor) and own.stacked:
                yield LazyPart(stored, own, tensors[0])
            else:
                yield stored.part(tensors[0].map(), own)

    @functools.cached_property
    def tensors(self) -> dict[str, MappedTensor]:
        """The stored tensors, checked against the config."""
        found = self._list_tensors()
        wanted = {
            name: stored.shape
            for stored in self.storage
            for layer in stored.layers
            for name in stored.names(layer)
        }
        fix = "The weights and config.json do not belong together; get both from one source."
        for name, shape in wanted.items():
            if name not in found:
                files = sorted({tensor.file for tensor in found.values()})
                raise UserError(
                    f"{files[0] if len(files) == 1 else self.name} lacks the tensor {name}. {fix}"
                )
            if found[name].shape != shape:
                raise UserError(
                    f"{found[name].file}: {name} has shape {found[name].shape}, not {shape}. {fix}"
                )
        for name in found.keys() - wanted.keys():
            if not self._may_be_unused(name):
                raise UserError(f"{found[name].file} holds {name}, which the model would not use. {fix}")
        if self.expected_fingerprint and _fingerprint(found) != self.expected_fingerprint:
            raise UserError(
                f"{self.name} does not hold the weights that the run started from. Restore that model."
            )
        return found


def _fingerprint(tensors: dict[str, MappedTensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].samples())
    return digest.hexdigest()
