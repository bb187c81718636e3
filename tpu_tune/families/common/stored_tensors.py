"""How a file format names and shapes the decoder's weights, and the way between its tensors and ours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Role, Weight
from tpu_tune.model.weight_table import weights

DimGroups = tuple[tuple[str, ...], ...]
"""For each of a stored tensor's dimensions, those of ours that make it up."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that a file has for each of some layers, or once.

    Several weights in one tensor lie side by side along an output dimension.
    """

    pattern: str
    """The name. `{}` is the layer's number, `{expert}` an expert's, and `{suffix}` is the layer's as Keras
    counts: "", "_1", "_2" and so on."""
    parts: tuple[Weight, ...]
    groups: DimGroups

    @property
    def layers(self) -> tuple[int, ...]:
        """The layer's number for each row of the parts' stacks. Weights that are not stacked have one, 0."""
        return self.parts[0].layers or (0,)

    @property
    def one_per_expert(self) -> bool:
        """Whether each expert's matrix is a tensor of its own."""
        return "{expert}" in self.pattern

    def names(self, layer: int) -> list[str]:
        """One name, or one for each expert, in the model's layer with this number."""
        experts = range(self.parts[0].sizes["experts"] if self.one_per_expert else 1)
        suffix = f"_{layer}" if layer else ""
        return [self.pattern.format(layer, suffix=suffix, expert=expert) for expert in experts]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the tensor under each of `names`."""
        return self._whole_shape[1:] if self.one_per_expert else self._whole_shape

    def part(self, tensor: np.ndarray, weight: Weight) -> np.ndarray:
        """A view of `weight` in our shape. Nothing is copied, so a mapped file stays unread."""
        ungrouped = tensor.reshape([self._joined_shape[axis] for axis in self._order])
        joined = ungrouped.transpose(np.argsort(self._order))
        ends = np.cumsum([part.shape[self._axis] for part in self.parts])
        return np.split(joined, ends[:-1], self._axis)[self.parts.index(weight)]

    def tensors(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One tensor for each of `names`, from one layer's array for each of `parts`."""
        joined = np.concatenate(arrays, self._axis) if len(arrays) > 1 else arrays[0]
        tensor = np.ascontiguousarray(joined.transpose(self._order)).reshape(self._whole_shape)
        return list(tensor) if self.one_per_expert else [tensor]

    @property
    def _axis(self) -> int:
        """The outputs in which the parts differ, as heads do in multi-query attention, or else the last."""
        first = self.parts[0]
        axes = [first.dims.index(dim) for dim in first.outputs]
        differing = [axis for axis in axes if len({part.shape[axis] for part in self.parts}) > 1]
        return differing[0] if differing else axes[-1]

    @property
    def _joined_shape(self) -> list[int]:
        shape = list(self.parts[0].shape)
        shape[self._axis] = sum(part.shape[self._axis] for part in self.parts)
        return shape

    @property
    def _order(self) -> list[int]:
        """Our axes, in the file's order."""
        return [self.parts[0].dims.index(dim) for group in self.groups for dim in group]

    @property
    def _whole_shape(self) -> tuple[int, ...]:
        """With all experts, even if the file has them one by one."""
        sizes = dict(zip(self.parts[0].dims, self._joined_shape, strict=True))
        return tuple(math.prod(sizes[dim] for dim in group) for group in self.groups)


def stored_tensors(
    model: ModelConfig, pattern: Callable[[Weight], str], groups: Callable[[Weight], DimGroups]
) -> list[StoredTensor]:
    """Weights with the same pattern and the same layers share a tensor."""
    sharers: dict[tuple[str, tuple[int, ...]], list[Weight]] = {}
    for weight in weights(model).values():
        sharers.setdefault((pattern(weight), weight.layers), []).append(weight)
    return [StoredTensor(name, tuple(parts), groups(parts[0])) for (name, _), parts in sharers.items()]


def is_bias(weight: Weight) -> bool:
    return weight.role in (Role.BIAS, Role.ROUTER_BIAS)
