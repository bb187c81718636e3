"""How a file format names and shapes the decoder's weights, and the way between its tensors and ours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tpu_tune.model.config import ModelConfig
from tpu_tune.model.weight import Role, Weight
from tpu_tune.model.weight_table import weights

DimGroups = tuple[tuple[str, ...], ...]
"""For each of a stored tensor's dimensions, those of ours that make it up."""

Joining = Literal["blocks", "heads", "alternating"]
"""How several weights share a tensor's outputs: one after another, head by head where they have as many
heads, or value by value."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that a file has for each of some layers, or once."""

    pattern: str
    """The name. `{}` is the layer's number, `{expert}` an expert's, and `{suffix}` is the layer's as Keras
    counts: "", "_1", "_2" and so on."""
    parts: tuple[Weight, ...]
    groups: DimGroups
    joining: Joining = "blocks"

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
        if self.joining == "alternating":
            return np.moveaxis(
                np.moveaxis(joined, self._axis, 0)[self.parts.index(weight) :: len(self.parts)], 0, self._axis
            )
        ends = np.cumsum([part.shape[self._axis] for part in self.parts])
        return np.split(joined, ends[:-1], self._axis)[self.parts.index(weight)]

    def slice_of_part(
        self, read: Callable[[tuple[slice, ...]], np.ndarray], weight: Weight, index: tuple[slice, ...]
    ) -> np.ndarray:
        """`part(tensor, weight)[index]`, for a tensor that is costly to `read`: only a box of it is."""
        leading = [self.parts[0].dims.index(group[0]) for group in self.groups]
        ranges = {axis: range(weight.shape[axis])[index[axis]] for axis in leading}
        box = []
        for axis, size in zip(leading, self._whole_shape, strict=True):
            own = self._among_parts(weight, ranges[axis]) if axis == self._axis else ranges[axis]
            inner = size // self._joined_shape[axis]
            box.append(slice(own.start * inner, own.stop * inner, own.step))

        def narrowed(part: Weight) -> Weight:
            sizes = (len(ranges[axis]) if axis in ranges else size for axis, size in enumerate(part.shape))
            return replace(part, shape=tuple(sizes), dims=self.parts[0].dims)  # The names in `groups`.

        in_box = (weight,) if self._axis in leading else self.parts
        part = replace(self, parts=tuple(map(narrowed, in_box))).part(read(tuple(box)), narrowed(weight))
        return part[tuple(slice(None) if axis in ranges else own for axis, own in enumerate(index))]

    def _among_parts(self, weight: Weight, own: range) -> range:
        """Where some of `weight`'s places along `_axis` are, once the parts are joined."""
        number, count = self.parts.index(weight), len(self.parts)
        if self.joining == "alternating":
            return range(count * own.start + number, count * own.stop, count)
        before = sum(part.shape[self._axis] for part in self.parts[:number])
        return range(before + own.start, before + own.stop)

    def tensors(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One tensor for each of `names`, from one layer's array for each of `parts`."""
        joined = arrays[0]
        if len(arrays) > 1 and self.joining == "alternating":
            joined = np.stack(arrays, self._axis + 1).reshape(self._joined_shape)
        elif len(arrays) > 1:
            joined = np.concatenate(arrays, self._axis)
        tensor = np.ascontiguousarray(joined.transpose(self._order)).reshape(self._whole_shape)
        return list(tensor) if self.one_per_expert else [tensor]

    @property
    def _axis(self) -> int:
        """The one of our axes along which the parts are joined."""
        first = self.parts[0]
        axes = [first.dims.index(dim) for dim in first.outputs]
        are_alike = len({part.shape for part in self.parts}) == 1
        return axes[-1] if are_alike and self.joining != "blocks" else axes[0]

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
    model: ModelConfig,
    pattern: Callable[[Weight], str],
    groups: Callable[[Weight], DimGroups],
    joining: Joining = "blocks",
) -> list[StoredTensor]:
    """Weights with the same pattern and the same layers share a tensor."""
    sharers: dict[tuple[str, tuple[int, ...]], list[Weight]] = {}
    for weight in weights(model).values():
        sharers.setdefault((pattern(weight), weight.layers), []).append(weight)
    return [
        StoredTensor(name, tuple(parts), groups(parts[0]), joining) for (name, _), parts in sharers.items()
    ]


def is_bias(weight: Weight) -> bool:
    return weight.role in (Role.BIAS, Role.ROUTER_BIAS)
