"""How a file format names and shapes the decoder's weights, and the way between its tensors and ours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_tune.model.config import ModelConfig, Weight, weights

Groups = tuple[tuple[str, ...], ...]
"""For each of a stored tensor's dimensions, those of ours that make it up."""


@dataclass(frozen=True)
class Stored:
    """One block's tensor. Several weights in one lie side by side along an output dimension."""

    pattern: str
    """The name: `{}` is the block's number, and `{suffix}` is "", "_1", "_2" and so on, as Keras counts."""
    parts: tuple[Weight, ...]
    groups: Groups

    @property
    def apart(self) -> bool:
        """Whether each expert's matrix is a tensor of its own."""
        return "{expert}" in self.pattern

    def names(self, block: int) -> list[str]:
        experts = range(self.parts[0].shape[0] if self.apart else 1)
        return [self.pattern.format(block, suffix=f"_{block}" if block else "", expert=e) for e in experts]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._whole_shape[self.apart :]

    def part(self, tensor: np.ndarray, weight: Weight) -> np.ndarray:
        """A view of `weight` in our shape. Nothing is copied, so a mapped file stays unread."""
        whole = tensor.reshape([self._joined_shape[d] for d in self._order]).transpose(
            np.argsort(self._order)
        )
        ends = np.cumsum([part.shape[self._axis] for part in self.parts])
        return np.split(whole, ends[:-1], self._axis)[self.parts.index(weight)]

    def tensors(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One tensor for each of `names`, from an array for each of `parts`."""
        whole = np.concatenate(arrays, self._axis) if len(arrays) > 1 else arrays[0]
        tensor = np.ascontiguousarray(whole.transpose(self._order)).reshape(self._whole_shape)
        return list(tensor) if self.apart else [tensor]

    @property
    def _axis(self) -> int:
        """The outputs in which the parts differ, as heads do in multi-query attention, or else the last."""
        first = self.parts[0]
        axes = [first.dims.index(dim) for dim in first.outputs]
        return next((a for a in axes if any(p.shape[a] != first.shape[a] for p in self.parts)), axes[-1])

    @property
    def _joined_shape(self) -> list[int]:
        shape = list(self.parts[0].shape)
        shape[self._axis] = sum(part.shape[self._axis] for part in self.parts)
        return shape

    @property
    def _order(self) -> list[int]:
        return [self.parts[0].dims.index(dim) for group in self.groups for dim in group]

    @property
    def _whole_shape(self) -> tuple[int, ...]:
        sizes = dict(zip(self.parts[0].dims, self._joined_shape, strict=True))
        return tuple(math.prod(sizes[dim] for dim in group) for group in self.groups)


def stored_tensors(
    model_config: ModelConfig, name: Callable[[Weight], str], groups: Callable[[Weight], Groups]
) -> list[Stored]:
    sharers: dict[str, list[Weight]] = {}
    for weight in weights(model_config).values():
        sharers.setdefault(name(weight), []).append(weight)
    return [Stored(pattern, tuple(parts), groups(parts[0])) for pattern, parts in sharers.items()]


def blocks(model_config: ModelConfig, weight: Weight) -> range:
    return range(model_config.layers if weight.stacked else 1)
