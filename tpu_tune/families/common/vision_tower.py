"""What a multimodal family provides to move its vision tower between a preset and Hugging Face's form."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np


class TensorPair(NamedTuple):
    """One tensor's name in each form."""

    keras: str
    hf: str
    axes: tuple[int, ...] | None = None
    """The transpose that makes Hugging Face's tensor from the preset's."""


class VisionTower(abc.ABC):
    """The tower of one model, as its preset describes it. It is carried to exports, and never run."""

    MODEL_TYPE: ClassVar[str]
    """That of transformers for the language model and the tower together."""
    GROUP: ClassVar[str]
    """How the names of its variables start in a preset."""

    @classmethod
    @abc.abstractmethod
    def of_preset(cls, config: dict[str, Any], name: str) -> "VisionTower | None":
        """By the `config.json` of the model `name`. None if it is for text alone."""

    @classmethod
    @abc.abstractmethod
    def backbone_fields(cls, hf_config: dict[str, Any], hidden: int, name: str) -> dict[str, Any]:
        """What a backbone's config needs for the tower in Hugging Face's config."""

    @abc.abstractmethod
    def hf_fields(self) -> dict[str, Any]:
        """What Hugging Face's `config.json` needs for it."""

    @abc.abstractmethod
    def tensor_pairs(self) -> Iterator[TensorPair]: ...

    @abc.abstractmethod
    def preset_tensors(
        self, hf_tensors: Iterable[tuple[str, np.ndarray]]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """A preset's variables, by name. Refuses tensors that are missing or have no place."""

    @abc.abstractmethod
    def image_processor(self) -> dict[str, Any]:
        """Hugging Face's `preprocessor_config.json`."""

    @abc.abstractmethod
    def preprocessor_fields(self) -> dict[str, Any]:
        """What KerasHub's preprocessor needs for images, with its `image_converter`."""
