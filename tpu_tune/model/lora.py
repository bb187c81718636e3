"""LoRA adapters: their settings, their starting values, and their merge into a kernel on the host."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from tpu_tune.model.weight import Role, Weight

RSLORA_ALPHA = 16.0
"""The default under rsLoRA, whose point is that one alpha suits every rank."""

NORMS = "_norms"
"""Added to the path of a DoRA magnitude, for the norms that it is divided by. See `dora.with_norms`."""


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    use_rslora: bool = False
    """Rank-stabilized LoRA (arXiv:2312.03732), which divides alpha by the rank's square root."""
    use_dora: bool = False
    """See `dora.py`. Experts then take no adapters."""
    dropout: float = 0.0
    """The share of the adapters' inputs that training drops. See `lora_dropout.py`. Experts take none."""

    @property
    def name(self) -> str:
        return "DoRA" if self.use_dora else "LoRA"

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.use_rslora else self.rank)

    def adapts(self, weight: Weight) -> bool:
        return weight.lora_target in self.targets and not (self.use_dora and weight.per_expert)


def initial_adapter(weight: Weight, seed: int) -> np.ndarray:
    """The whole stack in float32, the same on every mesh. As in PEFT, A is uniform and B is zero."""
    assert weight.role is not Role.LORA_MAGNITUDE, "It starts at its kernel's norms."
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
