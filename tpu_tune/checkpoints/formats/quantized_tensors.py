"""Checkpoints that are stored quantized: FP8 with a scale for each block, as DeepSeek's, and gpt-oss's MXFP4.

Each pair of values and scales acts as the one tensor that it stands for. Only the part that is read is
dequantized, so a model streams into its shards as any other does.
"""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor
from tpu_tune.errors import UserError
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.stored_tensors import StoredTensor
from tpu_tune.model.weight import Weight

FIELD = "quantization_config"

_MX_BLOCK = 32
_NIBBLES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_NIBBLES, 16), np.repeat(_NIBBLES, 16)], axis=1)
"""The two values in each byte. The low four bits come first."""
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(MappedTensor, abc.ABC):
    """`shape` and `stored_type` are those of what it stands for."""

    values: MappedTensor
    scales: MappedTensor

    @abc.abstractmethod
    def read(self, box: tuple[slice, ...]) -> np.ndarray: ...

    def map(self) -> np.ndarray:
        """All of it, in memory."""
        return self.read((slice(None),) * len(self.shape))

    def samples(self) -> bytes:
        return self.values.samples() + self.scales.samples()


@dataclass(frozen=True, kw_only=True)
class _Fp8Tensor(QuantizedTensor):
    block: tuple[int, int]

    def read(self, box: tuple[slice, ...]) -> np.ndarray:
        *leading, rows, columns = box
        scales = np.asarray(self.scales.map(), np.float32)
        scales = scales.reshape(*self.shape[:-2], *_grid(self.shape, self.block))[tuple(leading)]
        own_rows, own_columns = (
            np.arange(size)[part] // side
            for size, part, side in zip(self.shape[-2:], (rows, columns), self.block, strict=True)
        )
        result = _FP8_VALUES[self.values.map().view(np.uint8)[box]]
        result *= scales[..., own_columns][..., own_rows, :]
        return result


@dataclass(frozen=True, kw_only=True)
class _Mxfp4Tensor(QuantizedTensor):
    """(experts, inputs, outputs). Files have the outputs first, and a power of two for each 32 inputs."""

    def read(self, box: tuple[slice, ...]) -> np.ndarray:
        experts, inputs, outputs = box
        start, stop, _ = inputs.indices(self.shape[1])
        blocks = slice(start // _MX_BLOCK, math.ceil(stop / _MX_BLOCK))
        values, scales = (part.map()[experts, outputs, blocks] for part in (self.values, self.scales))
        result = np.empty((*scales.shape[:2], stop - start), self.dtype)  # bfloat16 holds them exactly.
        for matrix, packed, exponents in zip(result, values, scales, strict=True):
            whole = _FP4_PAIRS[packed] * np.exp2(exponents.astype(np.float32) - 127)[..., None, None]
            matrix[:] = whole.reshape(len(matrix), -1)[:, start % _MX_BLOCK :][:, : stop - start]
        return result.swapaxes(1, 2)


@dataclass(frozen=True)
class StoredQuantization:
    method: str
    """transformers' `quant_method`."""
    block: tuple[int, int] | None = None
    """Of FP8. Without one, a matrix has one scale."""

    @classmethod
    def of(cls, config: Mapping[str, Any], name: str) -> "StoredQuantization | None":
        """By the config.json of the model `name`. None unless it is one that we read."""
        fields = config.get(FIELD)
        if not isinstance(fields, dict) or fields.get("quant_method") not in ("fp8", "mxfp4"):
            return None
        block = fields.get("weight_block_size", [128, 128])
        if fields["quant_method"] == "mxfp4" or block is None:
            return cls(fields["quant_method"])
        if not isinstance(block, list) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
            reader = ConfigReader(config, f"config.json of {name}").part(FIELD)
            reader.refuse("weight_block_size", "it must be two whole numbers above 0, or null")
        return cls("fp8", (block[0], block[1]))

    def dequantizing(self, found: Mapping[str, MappedTensor]) -> dict[str, MappedTensor]:
        """`found`, with one tensor in place of each pair, and without the activations' scales."""
        tensors = {name: tensor for name, tensor in found.items() if not name.endswith("activation_scale")}
        values_end, scales_end = ("_blocks", "_scales") if self.method == "mxfp4" else ("", "_scale_inv")
        for name in [name.removesuffix(scales_end) for name in found if name.endswith(scales_end)]:
            if name + values_end in tensors:
                values, scales = (
                    replace(tensors.pop(name + end), is_packed=True) for end in (values_end, scales_end)
                )
                joined = (
                    _mxfp4(values, scales) if self.method == "mxfp4" else _fp8(values, scales, self.block)
                )
                if not joined:
                    raise UserError(
                        f"{values.file}: {name} has {values.stored_type} values of shape {values.shape} and "
                        f"{scales.stored_type} scales of shape {scales.shape}, which is not the "
                        f"{self.method} that its config.json describes. Get both from one source."
                    )
                tensors[name] = joined
        return tensors


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """The blocks at a matrix's ends may be partial."""
    return math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])


def _fp8(values: MappedTensor, scales: MappedTensor, block: tuple[int, int] | None) -> QuantizedTensor | None:
    shape = values.shape
    if values.stored_type != "F8_E4M3" or len(shape) < 2 or scales.stored_type not in ("F32", "BF16", "F16"):
        return None
    if block is None:
        block, fits = (shape[-2], shape[-1]), math.prod(scales.shape) == math.prod(shape[:-2])
    else:
        fits = scales.shape == (*shape[:-2], *_grid(shape, block))
    return (
        _Fp8Tensor(values.file, 0, shape, "F32", values=values, scales=scales, block=block) if fits else None
    )


def _mxfp4(values: MappedTensor, scales: MappedTensor) -> QuantizedTensor | None:
    are_bytes = values.stored_type == scales.stored_type == "U8"
    if not are_bytes or len(scales.shape) != 3 or values.shape != (*scales.shape, _MX_BLOCK // 2):
        return None
    experts, outputs, blocks = scales.shape
    shape = experts, blocks * _MX_BLOCK, outputs
    return _Mxfp4Tensor(values.file, 0, shape, "BF16", values=values, scales=scales)


class LazyPart:
    """Acts as the array of one weight in one layer. A slice of it dequantizes little more than itself."""

    def __init__(self, stored: StoredTensor, weight: Weight, tensor: QuantizedTensor) -> None:
        self._stored, self._weight, self._tensor = stored, weight, tensor
        self.shape, self.ndim = weight.shape, len(weight.shape)

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        """`index` has a slice for each dimension, or starts with `...`."""
        slices = tuple(part for part in index if part is not ...)
        whole = (slice(None),) * (self.ndim - len(slices))
        return self._stored.slice_of_part(self._tensor.read, self._weight, whole + slices)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[(...,)], dtype)
