"""LoRA adapters: their settings, their starting values, and their merge into a kernel on the host."""

import zlib
from dataclasses import dataclass

import numpy as np

from tpu_tune.model.weight import Role, Weight


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, weight: Weight) -> bool:
        return weight.lora_target in self.targets


def initial_adapter(weight: Weight, seed: int) -> np.ndarray:
    """The whole stack in float32, the same on every mesh. As in PEFT, A is uniform and B is zero."""
    if weight.role is Role.LORA_B:
        return np.zeros(weight.array_shape, np.float32)
    bound = weight.fan_in**-0.5
    random = np.random.default_rng([seed, zlib.crc32(weight.path.encode())])
    return random.uniform(-bound, bound, weight.array_shape).astype(np.float32)


def merged(weight: Weight, kernel: np.ndarray, a: np.ndarray, b: np.ndarray, scale: float) -> np.ndarray:
    """One layer's `kernel + scale·A·B`. The sum is the only float32 array of that size that is made."""
    scaled = a * np.float32(scale)
    if weight.per_expert:
        total = scaled @ b
    else:
        product_dims = weight.inputs + weight.outputs
        total = np.tensordot(scaled, b, axes=1).transpose([product_dims.index(dim) for dim in weight.dims])
    total += np.asarray(kernel)
    return total
