"""Random quantized tensors in place of a model's projections. Each function gives those that a file holds,
and the same model's dequantized ones."""

import itertools

import ml_dtypes
import numpy as np

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
"""By a nibble's low three bits. The highest is the sign."""


def as_mxfp4(tensors):
    random, stored, plain = np.random.default_rng(0), dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = random.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        exponents = random.integers(121, 124, codes.shape[:-1], np.uint8)
        stored |= {f"{name}_blocks": codes[..., 0::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents}
        values = np.where(codes < 8, 1, -1) * _E2M1[codes % 8] * 2.0 ** (exponents[..., None] - 127.0)
        plain[name] = np.ascontiguousarray(values.reshape(experts, outputs, inputs).swapaxes(1, 2), "f")
    return stored, plain


def in_blocks(block):
    """FP8. Without a `block`, a matrix has one scale, and one for its activations."""

    def as_fp8(tensors):
        stored, plain = dict(tensors), dict(tensors)
        for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
            matrix = tensors[name]
            height, width = block or matrix.shape
            scales = np.zeros((-(-matrix.shape[0] // height), -(-matrix.shape[1] // width)), "f")
            stored[name], plain[name] = np.zeros(matrix.shape, ml_dtypes.float8_e4m3fn), np.zeros_like(matrix)
            for row, column in itertools.product(*map(range, scales.shape)):
                box = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
                scales[row, column] = np.abs(matrix[box]).max() / 448
                stored[name][box] = matrix[box] / scales[row, column]
                plain[name][box] = stored[name][box].astype("f") * scales[row, column]
            stored[f"{name}_scale_inv"] = scales if block else scales.reshape(())
            if not block:
                stored[name.replace("weight", "activation_scale")] = np.ones((), "f")
        return stored, plain

    return as_fp8
