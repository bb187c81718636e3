"""What a mixer or an MLP works with: its layer's weights, and the projections and norms made of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.model import cpu_matrices
from tpu_tune.model.cpu_matrices import MATRICES, MATRIX_ROW
from tpu_tune.model.execution import Execution
from tpu_tune.model.layers.cache import LayerCache
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.lora import NORMS, Lora
from tpu_tune.model.lora_dropout import LAYER_NUMBER, dropout
from tpu_tune.model.weight import SPLIT_WHILE_USED, Params, Weight
from tpu_tune.ops.matmul import matmul
from tpu_tune.ops.quantized import SCALES, dequantized
from tpu_tune.ops.sequence_layout import SequenceLayout
from tpu_tune.sharding.mesh import ROW_AXES, TOKEN_AXES, WEIGHT_AXES, Axes, constrain

VARIANT = "variant"
"""In a layer's params, if the mixers that share its program differ: which of them it is. See `scan_key`."""

_EINSUM_LETTERS = {"hidden": "h", "heads": "n", "kv_heads": "n", "head_dim": "d", "ffw": "f", "rank": "r"}


@dataclass(frozen=True, kw_only=True)
class LayerScope:
    execution: Execution
    layout: SequenceLayout
    norm: Norm
    lora: Lora | None
    weights: Mapping[str, Weight]
    """By their names inside the layer."""
    params: Params = field(default_factory=dict)
    """This layer's row of each stack, by the same names. Inputs that a layer has to itself are here too."""
    prepared: Any = None
    """What `Mixer.prepare` gave."""
    shared: Params = field(default_factory=dict)
    """What earlier layers have passed on. See `Mixer.shared_arrays`."""
    cache: LayerCache | None = None
    """Only in generation."""
    dropout_seeds: jax.Array | None = None
    """(rows, tokens), only in training with LoRA dropout."""
    offsets: Mapping[str, int] = field(default_factory=dict)
    """If `params` have only a part of a named dimension: where that part starts."""

    def split(self, x: jax.Array, *axes: Axes) -> jax.Array:
        """Shards an activation, given the mesh axes for its dimensions after the rows."""
        if self.cache:  # In generation, all devices that share a copy of the weights have every token.
            return constrain(x, self.execution.mesh, "batch", None, *axes[1:]) if x.ndim == 3 else x
        return constrain(x, self.execution.mesh, ROW_AXES, *axes)

    def normalize(self, module: str, x: jax.Array) -> jax.Array:
        return self.norm(self.params, module, x)

    def project(self, module: str, x: jax.Array, saved_as: str | None = None) -> jax.Array:
        """`x·W + (x·A)·B + bias`. The adapters are never added to W, so W needs no gradient.

        Tokens come before the last feature: (rows, tokens, hidden), or (rows, heads, tokens, head_dim).
        `saved_as` is the result's name in `SAVED_ACTIVATIONS`.
        """
        dropped = self._dropped(module, x)
        if self.has_dora(module):
            y = self._with_dora(module, x, dropped, saved_as or "residual")
            if dropped is None:  # The result follows from what DoRA has saved, without a matmul.
                saved_as = None
        else:
            y = self._matmul(x, f"{module}/kernel")
            if self._has_adapter(module):
                y += self._low_rank(module, x if dropped is None else dropped)
        if f"{module}/bias" in self.params:
            y += jnp.expand_dims(self.params[f"{module}/bias"], -2).astype(y.dtype)
        return checkpoint_name(y, saved_as) if saved_as else y

    def has_dora(self, module: str) -> bool:
        return f"{module}/lora_magnitude" in self.params

    def dora_gains(self, module: str) -> jax.Array | None:
        """m / ‖V‖, to multiply the projection's result. In float32: bfloat16 could not tell them from 1."""
        if not self.has_dora(module):
            return None
        magnitude = f"{module}/lora_magnitude"
        return jnp.expand_dims(self.params[magnitude] / self.params[magnitude + NORMS], -2)

    def adapter(self, module: str, dtype: Any) -> tuple[jax.Array, jax.Array] | None:
        """A with LoRA's scale in it, and B, for a sublayer that does its own matmuls."""
        if not (self.lora and self._has_adapter(module)):
            return None
        a, b = self.params[f"{module}/lora_a"], self.params[f"{module}/lora_b"]
        return (a * self.lora.scale).astype(dtype), b.astype(dtype)

    def _has_adapter(self, module: str) -> bool:
        return bool(self.lora) and f"{module}/lora_a" in self.params

    def _low_rank(self, module: str, x: jax.Array) -> jax.Array:
        assert self.lora
        low_rank = checkpoint_name(self._matmul(x, f"{module}/lora_a") * self.lora.scale, "lora")
        return self._matmul(low_rank, f"{module}/lora_b")

    def _dropped(self, module: str, x: jax.Array) -> jax.Array | None:
        """The adapter's input, if dropout applies to it."""
        if not self.lora or self.dropout_seeds is None or not self._has_adapter(module):
            return None
        first_feature = self.offsets.get(self.weights[f"{module}/kernel"].inputs[-1], 0)
        layer = self.params[LAYER_NUMBER]
        return dropout(x, self.lora.dropout, self.dropout_seeds, layer, module, first_feature)

    def _with_dora(self, module: str, x: jax.Array, dropped: jax.Array | None, saved_as: str) -> jax.Array:
        """`m / ‖V‖ · x·V`, for V = W + A·B. The magnitude's gradient needs x·V, so that is saved.

        With dropout it is PEFT's `x·W + (m / ‖V‖ · dropped·V - dropped·W)`, which takes W twice.
        """
        kernel = f"{module}/kernel"
        inputs = x if dropped is None else dropped
        unscaled = checkpoint_name(self._matmul(inputs, kernel) + self._low_rank(module, inputs), saved_as)
        gains = self.dora_gains(module)
        assert gains is not None
        y = (unscaled * gains).astype(unscaled.dtype)
        return y if dropped is None else y + self._matmul(x - dropped, kernel)

    def kernel(self, name: str, dtype: Any) -> jax.Array:
        """A weight as it is stored, or in `dtype` if it is stored quantized."""
        values, scales = self.params[name], self.params.get(name + SCALES)
        if scales is None:
            return values
        is_gathered = not self.cache and not self.execution.quantization
        if is_gathered:  # While still quantized, so that few bits travel.
            axes = [SPLIT_WHILE_USED.get(dim) for dim in self.weights[name].dims]
            values = constrain(values, self.execution.mesh, *axes)
            scales = constrain(scales, self.execution.mesh, *axes)
        return dequantized(values, scales, dtype)

    def _matmul(self, x: jax.Array, name: str) -> jax.Array:
        weight = self.weights[name]
        if self.cache:
            return self._with_weight_in_place(x, weight)
        stored_axes = [WEIGHT_AXES if dim == "hidden" else SPLIT_WHILE_USED.get(dim) for dim in weight.dims]
        y = matmul(
            _equation(weight),
            x,
            self.kernel(name, x.dtype),
            self.execution.quantization if weight.is_quantizable and not weight.is_adapter else None,
            lambda kernel: constrain(kernel, self.execution.mesh, *stored_axes),
        )
        *leading, last = (SPLIT_WHILE_USED.get(dim) for dim in weight.outputs)
        token_axes = TOKEN_AXES if "hidden" in weight.outputs else "seq"
        return self.split(y, *leading, token_axes, last)

    def _with_weight_in_place(self, x: jax.Array, weight: Weight) -> jax.Array:
        """Generation has few tokens, so they go to the devices that hold a weight's parts."""
        matrices: Any = self.params.get(weight.name + MATRICES)
        if matrices:
            return cpu_matrices.multiply(weight, x, matrices, self.params[weight.name + MATRIX_ROW])
        stored = self.execution.stored_axes(weight)

        def placed(y: jax.Array, features: tuple[str, ...], axes: Mapping[str, Axes]) -> jax.Array:
            *leading, last = map(axes.get, features)
            return constrain(y, self.execution.mesh, "batch", *leading, None, last)

        x = placed(placed(x, weight.inputs, SPLIT_WHILE_USED), weight.inputs, stored)
        y = matmul(_equation(weight), x, self.kernel(weight.name, x.dtype))
        return placed(placed(y, weight.outputs, stored), weight.outputs, SPLIT_WHILE_USED)


def _equation(weight: Weight) -> str:
    letters = {dim: _EINSUM_LETTERS.get(dim, "ABCD"[index]) for index, dim in enumerate(weight.dims)}

    def activation(features: tuple[str, ...]) -> str:
        *leading, last = (letters[dim] for dim in features)
        return f"b{''.join(leading)}t{last}"

    return f"{activation(weight.inputs)},{''.join(letters.values())}->{activation(weight.outputs)}"
