"""DoRA (arXiv:2402.09353): each of a projection's outputs has a trained magnitude m.

    W' = m · V / ‖V‖,   V = W + s·A·B

The norm is over the inputs. As in PEFT and in section 4.3 of the paper, it gets no gradient. Devices never
form V, since for each output

    ‖V‖² = ‖W‖² + 2s · Σ_r (AᵀW)_r · B_r + s² · Σ_r (AᵀA·B)_r · B_r
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.lora import NORMS
from tpu_tune.model.weight import Params, Role, Weight
from tpu_tune.model.weight_table import weights
from tpu_tune.ops.quantized import SCALES, block_size, dequantized, quantized

_SMALLEST_NORM = 1e-12
"""An output whose weights are all zero stays zero, and does not become 0 / 0."""

_STRIP_INPUTS = 256
"""The inputs of a kernel that the host converts at a time. Whole blocks of a quantized one."""


def with_norms(config: ModelConfig, execution: Execution, params: Params) -> Params:
    """`params` with ‖V‖ beside each magnitude, as the layers need it.

    That takes a pass over the kernels, unless `params` has the norms already. So call this before a loop
    that runs the model many times on the same weights.
    """
    missing = [path for path in magnitude_paths(config) if path + NORMS not in params]
    return {**params, **{path + NORMS: _norms(config, execution, params, path) for path in missing}}


def unit_magnitudes(
    config: ModelConfig, execution: Execution, params: Params, targets: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """The magnitudes `targets`, at the values that leave each V as it is."""

    def norms(params: Params) -> dict[str, jax.Array]:
        return {path: _norms(config, execution, params, path) for path in targets}

    return jax.jit(norms, out_shardings={path: like.sharding for path, like in targets.items()})(params)


def magnitude_paths(config: ModelConfig) -> list[str]:
    return [path for path, weight in weights(config).items() if weight.role is Role.LORA_MAGNITUDE]


def _norms(config: ModelConfig, execution: Execution, params: Params, magnitude_path: str) -> jax.Array:
    """‖V‖ (layers, outputs...) in float32. A layer at a time, so that no stack is dequantized whole."""
    assert config.lora
    table = weights(config)
    kernel = table[table[magnitude_path].kernel_path]
    a, b = kernel.adapters(config.lora.rank)
    stacks = params[kernel.path], params.get(kernel.path + SCALES), params[a.path], params[b.path]
    stages = execution.pipeline.stages if execution.pipeline else 1  # Each works on its own layers.
    by_stage = jax.tree.map(lambda x: jax.lax.stop_gradient(x).reshape(stages, -1, *x.shape[1:]), stacks)
    of_each_stage = jax.vmap(functools.partial(_layer_norms, kernel, config.lora.scale, execution.dtype))

    def of_row(row: jax.Array) -> jax.Array:
        rows = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, row, 1, keepdims=False), by_stage)
        return of_each_stage(*rows)

    norms = jax.lax.map(of_row, jnp.arange(len(kernel.layers) // stages))  # (rows, stages, outputs...)
    return norms.swapaxes(0, 1).reshape(kernel.magnitude().array_shape)


def _layer_norms(
    kernel: Weight,
    scale: float,
    dtype: str,
    values: jax.Array,
    scales: jax.Array | None,
    a: jax.Array,
    b: jax.Array,
) -> jax.Array:
    w = values if scales is None else dequantized(values, scales, dtype)
    inputs, inputs_of_a = _input_axes(kernel), tuple(range(a.ndim - 1))
    base_squares = jnp.square(w.astype(jnp.float32)).sum(inputs)  # (outputs...)
    a_w = jnp.tensordot(a.astype(w.dtype), w, (inputs_of_a, inputs), preferred_element_type=jnp.float32)
    a_a = jnp.tensordot(a, a, (inputs_of_a, inputs_of_a))  # (rank, rank)
    scaled_b = scale * b  # (rank, outputs...), as is a_w
    added_squares = jnp.sum((2 * a_w + jnp.tensordot(a_a, scaled_b, 1)) * scaled_b, axis=0)
    return jnp.sqrt(jnp.maximum(base_squares + added_squares, _SMALLEST_NORM**2))


def host_norms(kernel: Weight, layer: Any, quantize: str | None = None) -> np.ndarray:
    """The norm of each output of one layer's kernel, as devices hold it under `quantize`.

    The magnitudes start at these, so that new adapters change nothing.
    """
    squares = np.zeros(kernel.magnitude().shape, np.float32)
    size = block_size(layer.shape[-2])
    for start in range(0, layer.shape[-2], _STRIP_INPUTS):
        strip = np.asarray(layer[..., start : start + _STRIP_INPUTS, :], np.float32)
        if quantize:
            values, scales = quantized(strip, quantize, size)
            strip = values.astype(np.float32) * np.repeat(scales.astype(np.float32), size, axis=-2)
        squares += np.square(strip).sum(_input_axes(kernel))
    return np.sqrt(squares)


def rescaled(kernel: Weight, direction: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """One layer's W', written over its float32 `direction` V."""
    gains = np.asarray(magnitude, np.float32) / np.maximum(host_norms(kernel, direction), _SMALLEST_NORM)
    direction *= np.expand_dims(gains, _input_axes(kernel))
    return direction


def _input_axes(kernel: Weight) -> tuple[int, ...]:
    return tuple(kernel.dims.index(dim) for dim in kernel.inputs)
