"""Moves a multimodal model's vision and audio towers between a preset and Hugging Face's form."""

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader

TRANSPOSED = (1, 0)
TokenId = Callable[[str], int | None]
"""Gives a token's id, or None if the model has no such token."""


class JoinedHeads(NamedTuple):
    """Where Hugging Face's tensor has one axis for the preset's two, of heads and of a head's values."""

    axis: int
    heads: int


class TensorPair(NamedTuple):
    """One tensor's name in each form."""

    keras: str
    hf: str
    axes: tuple[int, ...] | None = None
    """The transpose that makes Hugging Face's tensor from the preset's."""
    joined: JoinedHeads | None = None
    """What is joined after that transpose."""

    def to_hf(self, tensor: np.ndarray) -> np.ndarray:
        if self.axes:
            tensor = tensor.transpose(self.axes)
        if self.joined:
            axis = self.joined.axis
            tensor = tensor.reshape(*tensor.shape[:axis], -1, *tensor.shape[axis + 2 :])
        return tensor

    def to_preset(self, tensor: np.ndarray) -> np.ndarray:
        if self.joined:
            axis, heads = self.joined
            tensor = tensor.reshape(*tensor.shape[:axis], heads, -1, *tensor.shape[axis + 1 :])
        return tensor.transpose(np.argsort(self.axes)) if self.axes else tensor


class Towers(abc.ABC):
    """The towers of one model, as its preset describes them. They are carried to exports, and never run."""

    MODEL_TYPE: ClassVar[str]
    """That of transformers for the language model and the towers together."""
    CAVEAT: ClassVar[str | None] = None
    """What KerasHub gets wrong in their inputs."""

    def __init__(self, backbone: ConfigReader, name: str) -> None:
        """`backbone` has the fields in the preset's `config.json`, and `name` is the model's."""
        self._backbone, self._name = backbone, name

    @classmethod
    def of_preset(cls, config: dict[str, Any], name: str) -> "Towers | None":
        """By the `config.json` of the model `name`. None if it is for text alone."""
        backbone = ConfigReader(config["config"], f"config.json of {name}")
        has_any = backbone.get("vision_encoder") or backbone.get("audio_encoder")
        return cls(backbone, name) if has_any else None

    @classmethod
    @abc.abstractmethod
    def backbone_fields(cls, hf_config: ConfigReader, hidden: int) -> dict[str, Any]:
        """What a backbone's config needs for the towers in Hugging Face's. Refuses those it cannot hold."""

    @abc.abstractmethod
    def in_hf_config(self, config: dict[str, Any], token_id: TokenId) -> dict[str, Any]:
        """Hugging Face's `config` with the towers. Refuses those that it cannot hold."""

    @abc.abstractmethod
    def tensor_pairs(self) -> Iterator[TensorPair]: ...

    @abc.abstractmethod
    def hf_processor_files(self, preprocessor: ConfigReader) -> dict[str, dict[str, Any]]:
        """How transformers prepares the towers' inputs, by file name, from the preset's preprocessor."""

    @abc.abstractmethod
    def preprocessor_fields(self, tokenizer: ConfigReader, hf_processor: ConfigReader) -> dict[str, Any]:
        """The converters and sizes for KerasHub's preprocessor, for the media that the tokenizer can mark."""

    def preset_tensors(
        self, hf_tensors: Iterable[tuple[str, np.ndarray]]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """A preset's variables, by name. Refuses tensors that are missing or have no place."""
        missing = {self._plain_name(pair.hf): pair for pair in self.tensor_pairs()}
        for name, tensor in hf_tensors:
            if pair := missing.pop(self._plain_name(name), None):
                yield pair.keras, pair.to_preset(tensor)
            elif not self._is_never_read(name):
                raise UserError(f"KerasHub's encoders have no place for {name}. Use --format hf.")
        if missing:
            raise UserError(
                f"{self._name} lacks {next(iter(missing))}, which KerasHub's encoders need. Use --format hf."
            )

    def _plain_name(self, name: str) -> str:
        """A Hugging Face tensor's name without the parts that some files leave out."""
        return name

    def _is_never_read(self, name: str) -> bool:
        """Whether Hugging Face's files may hold this tensor although it changes no output."""
        return False


def numbered(group: str, number: int) -> str:
    """Keras's name in a weight file for one of several layers of a class."""
    return f"{group}_{number}" if number else group
