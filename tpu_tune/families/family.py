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
    """Hugging Face's module for each of our layers or paths. `{}` is the block's number.

    With `{expert}`, each expert has a tensor of its own. Without, one tensor stacks the experts, and two
    layers with the same module lie one after the other along its outputs.
    """
    experts_module: str = ""
    """What a block calls its experts once transformers has loaded them, which is what PEFT sees."""

    def module(self, weight: Weight, block: int, expert: int = 0) -> str:
        return self._pattern(weight).format(block, expert=expert)

    def tensor_names(self, weight: Weight, block: int) -> list[str]:
        experts = range(weight.shape[0] if self.stores_apart(weight) else 1)
        return [f"{self.module(weight, block, e)}.{_LEAVES.get(weight.name, 'weight')}" for e in experts]

    def tensor_shape(self, weight: Weight) -> tuple[int, ...]:
        shape = hf_shape(weight)
        if not weight.is_bank:
            return shape
        return (
            shape[1:]
            if self.stores_apart(weight)
            else (shape[0], shape[1] * len(self.sharers(weight)), shape[2])
        )

    def stores_apart(self, weight: Weight) -> bool:
        return "{expert}" in self._pattern(weight)

    def sharers(self, weight: Weight) -> list[str]:
        """The paths of the weights in this one's tensor, in their order there."""
        if not weight.is_bank:
            return [weight.path]
        return [
            f"{layer}/{weight.name}"
            for layer, module in self.modules.items()
            if module == self._pattern(weight)
        ]

    def _pattern(self, weight: Weight) -> str:
        return self.modules.get(weight.path) or self.modules[weight.layer]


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
    groups = (weight.dims[: weight.is_bank], weight.outputs, weight.inputs)
    return [[weight.dims.index(dim) for dim in dims] for dims in groups if dims]
