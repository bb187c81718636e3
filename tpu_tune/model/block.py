"""One decoder block, as pure functions of its weights."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.model.spec import BLOCK, Spec, weights
from tpu_tune.sharding.mesh import Axes

Params = Mapping[str, jax.Array]
"""Arrays by the path of their variable."""

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Query, key and value (rows, heads, tokens, head_dim) to the attended values."""

Split = Callable[[jax.Array, tuple[Axes, ...]], jax.Array]
"""Shards an activation, given the axes for its dimensions after the rows."""

Rotation = tuple[jax.Array, jax.Array]

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}
_LETTERS = {"hidden": "h", "heads": "n", "kv_heads": "n", "head_dim": "d", "ffw": "f", "rank": "r"}


def block(
    spec: Spec,
    params: Params,
    x: jax.Array,
    rotation: Rotation,
    attend: Attend,
    split: Split,
    pieces: int = 1,
) -> jax.Array:
    """x is (rows, tokens, hidden); `params` holds one block's slice of each stacked weight."""
    project = functools.partial(_project, spec, params, split)

    normed = rms_norm(spec, x, params[f"{BLOCK}pre_attention_norm/scale"])
    query = _rotate(project("attention/query", normed), rotation, spec.head_dim**-0.5)
    key = _rotate(project("attention/key", normed), rotation)
    value = project("attention/value", normed)
    attended = attend(*(checkpoint_name(part, "qkv") for part in (query, key, value)))
    x = checkpoint_name(x + project("attention/attention_output", attended), "residual")

    normed = rms_norm(spec, x, params[f"{BLOCK}pre_ffw_norm/scale"])
    for piece in _ffw_pieces(spec, params, pieces):
        project = functools.partial(_project, spec, piece, split)
        gate = checkpoint_name(project("ffw_gating", normed), "ffw")
        up = checkpoint_name(project("ffw_gating_2", normed), "ffw")
        x += project("ffw_linear", _ACTIVATIONS[spec.activation](gate) * up)
    return x


def _ffw_pieces(spec: Spec, params: Params, count: int) -> list[dict[str, jax.Array]]:
    """The weights of `count` narrower feed-forwards, whose outputs add up to the whole one's."""
    pieces = [dict(params) for _ in range(count)]
    for path, weight in weights(spec).items():
        if "ffw" in weight.dims:
            for piece, part in zip(
                pieces, jnp.split(params[path], count, weight.dims.index("ffw")), strict=True
            ):
                piece[path] = part
    for piece in pieces[1:]:
        piece.pop(f"{BLOCK}ffw_linear/bias", None)
    return pieces


def rms_norm(spec: Spec, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + spec.norm_epsilon)
    return (wide * (scale.astype(jnp.float32) + spec.norm_offset)).astype(x.dtype)


def rotation(spec: Spec, positions: jax.Array) -> Rotation:
    """Cosines and sines (rows, 1, tokens, head_dim). Always float32: bfloat16 cannot count past 256."""
    frequencies = spec.rope_theta ** -(np.arange(0, spec.head_dim, 2) / spec.head_dim)
    if scaling := spec.rope_scaling:
        kept = np.zeros_like(frequencies)
        if scaling.band:
            fast, slow = (2 * np.pi / wavelength for wavelength in scaling.band)
            kept = np.clip((frequencies - slow) / (fast - slow), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = positions[:, None, :, None].astype(jnp.float32) * np.tile(frequencies, 2).astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: jax.Array, rotation: Rotation, scale: float = 1.0) -> jax.Array:
    cos, sin = (part * scale for part in rotation)
    # A matmul swaps the halves and negates one, exactly. On a TPU it fuses, where slicing and joining copy.
    size = x.shape[-1]
    turn = np.eye(size, k=size // 2) - np.eye(size, k=-size // 2)
    turned = jnp.matmul(x, turn.astype(x.dtype), precision="highest" if x.dtype == jnp.float32 else None)
    return (x * cos + turned * sin).astype(x.dtype)


def _project(spec: Spec, params: Params, split: Split, name: str, x: jax.Array) -> jax.Array:
    """`x·W + (x·A)·B + bias`. The adapters are never added to W, so W needs no gradient."""
    table = weights(spec)

    def matmul(x: jax.Array, path: str) -> jax.Array:
        weight = table[path]
        inputs, outputs = _activation(weight.inputs), _activation(weight.outputs)
        equation = f"{inputs},{''.join(_LETTERS[d] for d in weight.dims)}->{outputs}"
        y = jnp.einsum(equation, x, params[path].astype(x.dtype))
        return split(y, tuple("model" if letter in "nf" else None for letter in outputs[1:]))

    layer = BLOCK + name
    y = matmul(x, f"{layer}/kernel")
    if spec.lora and f"{layer}/lora_a" in params:
        low = checkpoint_name(matmul(x, f"{layer}/lora_a") * spec.lora.scale, "lora")
        y += matmul(low, f"{layer}/lora_b")
    if (bias := params.get(f"{layer}/bias")) is not None:
        y += jnp.expand_dims(bias, -2).astype(y.dtype)
    return y


def _activation(dims: tuple[str, ...]) -> str:
    """The einsum letters of an activation with these features. Tokens come before the last of them."""
    letters = "".join(_LETTERS[dim] for dim in dims)
    return f"b{letters[:-1]}t{letters[-1]}"
