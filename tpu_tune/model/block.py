"""One decoder block, as pure functions of its weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from tpu_tune.config.settings import Exchange
from tpu_tune.model.config import BLOCK, ROUTER, ROUTER_BIAS, SLOTS, ModelConfig, Rope, Weight, weights
from tpu_tune.moe import layer as moe
from tpu_tune.moe.routing import Balance
from tpu_tune.ops.activations import ACTIVATIONS
from tpu_tune.ops.matmul import MatmulQuantization, matmul
from tpu_tune.ops.quantized import SCALES, widened
from tpu_tune.sharding.mesh import ROW_AXES, TOKEN_AXES, WEIGHT_AXES, Axes, axis_size, constrain, fitting_spec
from tpu_tune.sharding.target import Target

Params = Mapping[str, jax.Array]
"""Arrays by the path of their variable."""

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None], jax.Array]
"""Query, key and value (rows, heads, tokens, head_dim), and the block's LOCAL, to the attended values."""

Split = Callable[[jax.Array, tuple[Axes, ...]], jax.Array]
"""Shards an activation, given the axes for its dimensions after the rows."""

Rotation = tuple[jax.Array, jax.Array]

LAYER = "layer"
"""In a block's params: its number, if the experts' kernels there are whole stacks and not its slices."""

LOCAL = "local"
"""In a block's params: whether it keeps to the window, if only some blocks do."""

_SPLIT = {"heads": "model", "kv_heads": "model", "ffw": "model", "experts": "expert"}
"""The axes that split a kernel while it is used."""

_LETTERS = {"hidden": "h", "heads": "n", "kv_heads": "n", "head_dim": "d", "ffw": "f", "rank": "r"}


class Context(NamedTuple):
    """What every block of a pass shares."""

    mesh: Mesh
    target: Target
    rotations: tuple[Rotation, ...]
    """None, one, or a second for the local blocks."""
    real: jax.Array
    """(rows, tokens), False for padding."""
    split: Split
    pieces: int = 1
    quantization: MatmulQuantization | None = None
    moves_weights: bool = False
    """Whether kernels are gathered over `fsdp`. In decoding they stay where they are."""
    exchange: Exchange | None = None
    exchange_chunks: int = 1


def block(
    config: ModelConfig, params: Params, x: jax.Array, context: Context, attend: Attend
) -> tuple[jax.Array, Balance | None]:
    """x is (rows, tokens, hidden); `params` holds one block's slice of each stacked weight."""
    normed = context.split(norm(config, params, f"{BLOCK}pre_attention_norm", x), ("seq", None))

    def heads(name: str) -> jax.Array:
        y = _project(config, params, context, f"attention/{name}", normed)
        if config.query_key_norm:  # The norm's gradient needs its input, so that is kept and not its result.
            y = checkpoint_name(y, "qkv")
        return norm(config, params, f"{BLOCK}attention/{name}_norm", y)

    local = params.get(LOCAL)
    rotations = context.rotations
    if len(rotations) > 1:
        rotations = jax.tree.map(functools.partial(jnp.where, local), rotations[1:], rotations[:1])
    query = _rotate(heads("query"), rotations, config.attention_scale or config.head_dim**-0.5)
    key = _rotate(heads("key"), rotations)
    value = heads("value")
    if not config.query_key_norm:
        query, key, value = (checkpoint_name(part, "qkv") for part in (query, key, value))
    attended = attend(query, key, value, local)
    output = _project(config, params, context, "attention/attention_output", attended)
    x = checkpoint_name(x + _branch(config, params, "attention", output), "residual")

    normed = context.split(norm(config, params, f"{BLOCK}pre_ffw_norm", x), ("seq", None))
    if config.experts:
        output, balance = moe.mixture(
            config.experts,
            _expert_weights(config, params, context, x.dtype),
            _by_device(normed, context.mesh),
            _by_device(context.real, context.mesh),
            activation=config.activation,
            mesh=context.mesh,
            target=context.target,
            exchange=context.exchange,
            chunks=context.exchange_chunks,
            quantization=context.quantization,
        )
        output = context.split(output.swapaxes(1, 2).reshape(x.shape), (TOKEN_AXES, None))
        return x + _branch(config, params, "ffw", output), balance
    outputs = (_ffw(config, piece, context, normed) for piece in _ffw_pieces(config, params, context.pieces))
    for output in [functools.reduce(jnp.add, outputs)] if "ffw" in config.post_norms else outputs:
        x += _branch(config, params, "ffw", output)
    return x, None


def _by_device(x: jax.Array, mesh: Mesh) -> jax.Array:
    """(rows, tokens, ...) as (row shards, token shards, a device's rows, its tokens, ...)."""
    rows, parts = (axis_size(mesh.shape, axes) for axes in fitting_spec(mesh, x.shape[:2], ROW_AXES, "seq"))
    return x.reshape(rows, x.shape[0] // rows, parts, -1, *x.shape[2:]).swapaxes(1, 2)


def _branch(config: ModelConfig, params: Params, name: str, output: jax.Array) -> jax.Array:
    """What the attention or the feed-forward adds to the residual."""
    if name in config.post_norms:  # The norm's gradient needs its input, which a matmul made.
        output = norm(config, params, f"{BLOCK}post_{name}_norm", checkpoint_name(output, "residual"))
    return config.residual_scale * output


def _ffw(config: ModelConfig, params: Params, context: Context, x: jax.Array) -> jax.Array:
    project = functools.partial(_project, config, params, context)
    gate = checkpoint_name(project("ffw_gating", x), "ffw")
    if not config.gated:
        return project("ffw_linear", ACTIVATIONS[config.activation](gate))
    up = checkpoint_name(project("ffw_gating_2", x), "ffw")
    return project("ffw_linear", ACTIVATIONS[config.activation](gate) * up)


def _expert_weights(config: ModelConfig, params: Params, context: Context, dtype: Any) -> moe.MoeWeights:
    def bank(name: str) -> moe.ExpertWeights:
        layer = f"{BLOCK}experts/{name}"
        kernel = _kernel(weights(config)[f"{layer}/kernel"], params, context, dtype)
        if config.lora and f"{layer}/lora_a" in params:
            return moe.ExpertWeights(
                kernel, params[f"{layer}/lora_a"] * config.lora.scale, params[f"{layer}/lora_b"]
            )
        return moe.ExpertWeights(kernel)

    gate, up, down = map(bank, ("ffw_gating", "ffw_gating_2", "ffw_linear"))
    return moe.MoeWeights(
        params[ROUTER], gate, up, down, params.get(ROUTER_BIAS), params.get(SLOTS), layer=params.get(LAYER)
    )


def _ffw_pieces(config: ModelConfig, params: Params, count: int) -> list[dict[str, jax.Array]]:
    """The weights of `count` narrower feed-forwards, whose outputs add up to the whole one's."""
    pieces = [dict(params) for _ in range(count)]
    for path, weight in weights(config).items():
        for name in (path, path + SCALES) if "ffw" in weight.dims else ():
            parts = jnp.split(params[name], count, weight.dims.index("ffw")) if name in params else ()
            for piece, part in zip(pieces, parts, strict=False):
                piece[name] = part
    for piece in pieces[1:]:
        piece.pop(f"{BLOCK}ffw_linear/bias", None)
    return pieces


def norm(config: ModelConfig, params: Params, layer: str, x: jax.Array) -> jax.Array:
    """`x` through the norm `layer`, or as it is if the model has no such layer."""
    if (scale := params.get(f"{layer}/scale")) is None:
        return x
    wide = x.astype(jnp.float32)
    if config.layer_norm:
        wide -= jnp.mean(wide, axis=-1, keepdims=True)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + config.norm_epsilon)
    wide *= scale.astype(jnp.float32) + config.norm_offset
    return (wide + params[f"{layer}/bias"] if config.layer_norm else wide).astype(x.dtype)


def rotations(config: ModelConfig, positions: jax.Array) -> tuple[Rotation, ...]:
    return tuple(
        _rotation(rope, config.head_dim, positions) for rope in (config.rope, config.local_rope) if rope
    )


def _rotation(rope: Rope, size: int, positions: jax.Array) -> Rotation:
    """Cosines and sines (rows, 1, tokens, size). Always float32: bfloat16 cannot count past 256."""
    frequencies = rope.theta ** -(np.arange(0, size, 2) / size)
    if scaling := rope.scaling:
        kept = np.zeros_like(frequencies)
        if scaling.band:
            context, low, high = scaling.band
            kept = np.clip((frequencies * context / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = positions[:, None, :, None].astype(jnp.float32) * np.tile(frequencies, 2).astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: jax.Array, rotations: tuple[Rotation, ...], scale: float = 1.0) -> jax.Array:
    if not rotations:
        return x * scale
    cos, sin = (part * scale for part in rotations[0])
    # A matmul swaps the halves and negates one, exactly. On a TPU it fuses, where slicing and joining copy.
    size = x.shape[-1]
    turn = np.eye(size, k=size // 2) - np.eye(size, k=-size // 2)
    turned = jnp.matmul(x, turn.astype(x.dtype), precision="highest" if x.dtype == jnp.float32 else None)
    return (x * cos + turned * sin).astype(x.dtype)


def _kernel(weight: Weight, params: Params, context: Context, dtype: Any) -> jax.Array:
    """One block's weight, widened if it is quantized."""
    values, scales = params[weight.path], params.get(weight.path + SCALES)
    if scales is None:
        return values
    if (
        context.moves_weights and not context.quantization
    ):  # So that the few bits travel, and not the wide ones.
        values, scales = (constrain(a, context.mesh, *map(_SPLIT.get, weight.dims)) for a in (values, scales))
    return widened(values, scales, dtype)


def _project(config: ModelConfig, params: Params, context: Context, name: str, x: jax.Array) -> jax.Array:
    """`x·W + (x·A)·B + bias`. The adapters are never added to W, so W needs no gradient."""
    table = weights(config)

    def times(x: jax.Array, path: str) -> jax.Array:
        weight = table[path]
        inputs, outputs = _activation(weight.inputs), _activation(weight.outputs)
        equation = f"{inputs},{''.join(_LETTERS[d] for d in weight.dims)}->{outputs}"
        stored = [WEIGHT_AXES if dim == "hidden" else _SPLIT.get(dim) for dim in weight.dims]
        kernel, quantization = (
            _kernel(weight, params, context, x.dtype),
            None if weight.is_adapter else context.quantization,
        )
        y = matmul(equation, x, kernel, quantization, lambda kernel: constrain(kernel, context.mesh, *stored))
        axes: dict[str, Axes] = {"n": "model", "f": "model", "t": TOKEN_AXES if "h" in outputs else "seq"}
        return context.split(y, tuple(map(axes.get, outputs[1:])))

    layer = BLOCK + name
    y = times(x, f"{layer}/kernel")
    if config.lora and f"{layer}/lora_a" in params:
        low = checkpoint_name(times(x, f"{layer}/lora_a") * config.lora.scale, "lora")
        y += times(low, f"{layer}/lora_b")
    if (bias := params.get(f"{layer}/bias")) is not None:
        y += jnp.expand_dims(bias, -2).astype(y.dtype)
    return y


def _activation(dims: tuple[str, ...]) -> str:
    """The einsum letters of an activation with these features. Tokens come before the last of them."""
    letters = "".join(_LETTERS[dim] for dim in dims)
    return f"b{letters[:-1]}t{letters[-1]}"
