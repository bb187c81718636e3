"""Starting values for adapters, and their merge into a kernel. Both work on the host."""

import math
import zlib

import numpy as np

from tpu_tune.model.spec import Weight


def initial_adapter(weight: Weight, layers: int, seed: int) -> np.ndarray:
    """(layers, *shape) in float32, the same on every mesh. As in PEFT, A is uniform and B is zero."""
    shape = (layers, *weight.shape)
    if weight.name == "lora_b":
        return np.zeros(shape, np.float32)
    bound = math.prod(weight.shape[weight.is_bank : -1]) ** -0.5
    random = np.random.default_rng([seed, zlib.crc32(weight.path.encode())])
    return random.uniform(-bound, bound, shape).astype(np.float32)


def merged(weight: Weight, kernel: np.ndarray, a: np.ndarray, b: np.ndarray, scale: float) -> np.ndarray:
    """One block's `kernel + scale·A·B`, in float32."""
    if weight.is_bank:
        return np.asarray(kernel, np.float32) + (a * np.float32(scale)) @ b
    product_dims = weight.inputs + weight.outputs
    change = np.tensordot(a * np.float32(scale), b, axes=1)
    return kernel.astype(np.float32) + change.transpose([product_dims.index(dim) for dim in weight.dims])
