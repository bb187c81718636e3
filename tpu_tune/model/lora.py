"""Starting values for adapters, and their merge into a kernel. Both work on the host."""

import math
import zlib

import numpy as np

from tpu_tune.model.config import Weight


def initial_adapter(weight: Weight, layers: int, seed: int) -> np.ndarray:
    """(layers, *shape) in float32, the same on every mesh. As in PEFT, A is uniform and B is zero."""
    shape = (layers, *weight.shape)
    if weight.name == "lora_b":
        return np.zeros(shape, np.float32)
    bound = math.prod(weight.shape[weight.is_bank : -1]) ** -0.5
    random = np.random.default_rng([seed, zlib.crc32(weight.path.encode())])
    return random.uniform(-bound, bound, shape).astype(np.float32)


def merged(weight: Weight, kernel: np.ndarray, a: np.ndarray, b: np.ndarray, scale: float) -> np.ndarray:
    """One block's `kernel + scale·A·B`, in float32. The sum is the only wide array that is made."""
    scaled = a * np.float32(scale)
    if weight.is_bank:
        total = scaled @ b
    else:
        product_dims = weight.inputs + weight.outputs
        total = np.tensordot(scaled, b, axes=1).transpose([product_dims.index(dim) for dim in weight.dims])
    total += np.asarray(kernel)
    return total
