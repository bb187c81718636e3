"""DeepSeek-V3's multi-token prediction: one more block guesses the token after next."""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.data.formats.dataset_format import NO_LOSS
from tpu_tune.model import forward
from tpu_tune.model.block import Params, norm
from tpu_tune.model.config import BLOCK, MTP, MTP_JOIN, ModelConfig, Weight, mtp_block


def initial_weight(config: ModelConfig, weight: Weight, seed: int) -> np.ndarray:
    """The block starts by passing on the mean of its two inputs, and adds nothing of its own."""
    if weight.path == MTP_JOIN:
        return np.broadcast_to(np.eye(config.hidden, dtype=np.float32) / 2, weight.shape)
    is_last = weight.layer.endswith(("attention_output", "ffw_linear")) and not config.post_norms
    if weight.name == "scale":
        return np.full(weight.shape, ("post_" not in weight.path) - config.norm_offset, np.float32)
    if weight.name == "bias" or is_last:
        return np.zeros(weight.shape, np.float32)
    inputs = math.prod(
        size for dim, size in zip(weight.dims, weight.shape, strict=True) if dim in weight.inputs
    )
    random = np.random.default_rng([seed, zlib.crc32(weight.path.encode())])
    return random.standard_normal(weight.shape, np.float32) * np.float32(inputs**-0.5)


def targets_after_next(targets: jax.Array, segments: jax.Array) -> jax.Array:
    """(..., tokens). An example's last token has none, so nothing is predicted across a boundary."""
    later = jnp.where(segments[..., 1:] == segments[..., :-1], targets[..., 1:], NO_LOSS)
    return jnp.concatenate([later, jnp.full_like(targets[..., :1], NO_LOSS)], axis=-1)


def hidden_states(
    config: ModelConfig, execution: forward.Execution, params: Params, hidden: jax.Array, *inputs: jax.Array
) -> jax.Array:
    """What the head takes, from the model's own `hidden` states and its tokens, positions and segments."""
    tokens, positions, segments = inputs
    following = forward.embed_rows(
        config, execution, params, *(jnp.roll(a, -1, axis=1) for a in (tokens, positions))
    )
    halves = (
        norm(config, params, f"{MTP}hidden_norm", hidden),
        norm(config, params, f"{MTP}next_norm", following),
    )
    x = jnp.einsum("sbth,shj->btj", jnp.stack(halves), params[MTP_JOIN].astype(hidden.dtype))
    own = {path.replace(MTP, BLOCK): array for path, array in params.items() if path.startswith(MTP)}
    run_block = forward.block_function(mtp_block(config), execution, {}, positions, segments)
    x, _ = forward.recomputing(execution, run_block, is_scanned=False)(x, own)
    return forward.finish(config, params, x)
