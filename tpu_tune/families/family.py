"""What a family provides, and how a weight changes shape between Hugging Face's order and ours."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tpu_tune.families.config import Config
from tpu_tune.model.spec import EMBEDDINGS, Spec, Weight

_LEAVES = {"bias": "bias", "lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


@dataclass(frozen=True)
class Family:
    read_spec: Callable[[Config], Spec]
    modules: Mapping[str, str]
    """Hugging Face's module for each of our layers or paths. `{}` is the block's number."""

    def module(self, weight: Weight, block: int) -> str:
        return (self.modules.get(weight.path) or self.modules[weight.layer]).format(block)

    def tensor_name(self, weight: Weight, block: int) -> str:
        return f"{self.module(weight, block)}.{_LEAVES.get(weight.name, 'weight')}"


def hf_shape(weight: Weight) -> tuple[int, ...]:
    return tuple(math.prod(weight.shape[d] for d in group) for group in _hf_groups(weight))


def from_hf(weight: Weight, tensor: np.ndarray) -> np.ndarray:
    """A view of `tensor` in our shape. Nothing is copied, so a mapped file stays unread."""
    order = [d for group in _hf_groups(weight) for d in group]
    return tensor.reshape([weight.shape[d] for d in order]).transpose(np.argsort(order))


def to_hf(weight: Weight, array: np.ndarray) -> np.ndarray:
    order = [d for group in _hf_groups(weight) for d in group]
    return np.ascontiguousarray(array.transpose(order)).reshape(hf_shape(weight))


def _hf_groups(weight: Weight) -> list[list[int]]:
    """Our dimensions that make up each of the tensor's. A torch Linear is (outputs, inputs)."""
    if weight.path == EMBEDDINGS:
        return [[0], [1]]
    return [[weight.dims.index(dim) for dim in dims] for dims in (weight.outputs, weight.inputs) if dims]
