"""The whole decoder as pure functions. The Keras model, the train step and decoding all run these."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpu_tune.config.settings import Exchange, Recompute
from tpu_tune.model import stages
from tpu_tune.model.block import LAYER, LOCAL, Context, Params, block, norm, rotations
from tpu_tune.model.config import BLOCK, EMBEDDINGS, FINAL_NORM, HEAD, POSITIONS, ModelConfig, weights
from tpu_tune.model.pipeline import Pipeline
from tpu_tune.model.variables import trained_paths
from tpu_tune.moe import routing
from tpu_tune.ops import attention
from tpu_tune.ops.activations import soft_cap
from tpu_tune.ops.matmul import MatmulQuantization
from tpu_tune.ops.tuning import ffw_pieces
from tpu_tune.sharding.mesh import ROW_AXES, TOKEN_AXES, WEIGHT_AXES, Axes, axis_size, constrain
from tpu_tune.sharding.target import Target

# What each policy keeps of a block for the backward pass, beside the block's input.
_KEPT = {
    "projections": ("lora", "qkv", attention.SAVED, "residual", "ffw"),
    "ffw": ("lora", "qkv", attention.SAVED, "residual"),
    "matmuls": (attention.SAVED,),
    "full": (),
}


@dataclass(frozen=True)
class Execution:
    """How a decoder runs. None of this changes its mathematics beyond rounding."""

    mesh: Mesh
    target: Target
    dtype: str
    recompute: Recompute = "full"
    quantization: MatmulQuantization | None = None
    exchange: Exchange | None = None
    exchange_chunks: int = 1
    pipeline: Pipeline | None = None
    """Without one, `stage` splits rows and weights as `fsdp` does."""


def hidden_states(
    config: ModelConfig,
    execution: Execution,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    segments: jax.Array,
) -> tuple[jax.Array, routing.Balance | None]:
    """What the head takes (rows, tokens, hidden) for inputs (rows, tokens), and every layer's balance."""
    # Outside a checkpoint, JAX might save a copy of the whole stacks for every block.
    stacks, whole = block_weights(
        config, execution, params, frozen=bool(config.lora) and execution.recompute != "none"
    )
    x = embed_rows(config, execution, params, tokens, positions)
    if execution.pipeline:
        trained = {path: stacks.pop(path) for path in trained_paths(config) if path in stacks}
        x, balance = stages.through_stages(
            execution.pipeline,
            execution.mesh,
            functools.partial(block_function, config, execution),
            functools.partial(recomputing, execution),
            (trained, stacks, whole),
            x,
            positions,
            segments,
        )
    else:
        run_block = recomputing(execution, block_function(config, execution, whole, positions, segments))
        x, balance = jax.lax.scan(run_block, x, stacks)
    return finish(config, params, constrain(x, execution.mesh, ROW_AXES, TOKEN_AXES, None)), balance


def block_order(config: ModelConfig, execution: Execution) -> np.ndarray:
    """The block at each place of the stacks, and of the balance."""
    return np.array(execution.pipeline.order(config.layers) if execution.pipeline else range(config.layers))


def block_function(
    config: ModelConfig, execution: Execution, whole: Params, positions: jax.Array, segments: jax.Array
) -> stages.RunBlock:
    """One block for training, as a function of its input and its own weights."""
    attend = functools.partial(
        attention.attention,
        segments=segments,
        mesh=execution.mesh,
        target=execution.target,
        window=config.window,
        cap=config.attention_cap,
    )
    pieces = ffw_pieces(config.ffw, execution.mesh.shape["model"]) if execution.target.is_tpu else 1

    def split(x: jax.Array, axes: tuple[Axes, ...]) -> jax.Array:
        return constrain(x, execution.mesh, ROW_AXES, *axes)

    context = Context(
        execution.mesh,
        execution.target,
        rotations(config, positions),
        segments != 0,
        split,
        pieces,
        execution.quantization,
        moves_weights=True,
        exchange=execution.exchange,
        exchange_chunks=execution.exchange_chunks,
    )

    def run_block(x: jax.Array, sliced: Params) -> tuple[jax.Array, routing.Balance | None]:
        x, balance = block(config, {**sliced, **whole}, split(x, (TOKEN_AXES, None)), context, attend)
        return split(x, (TOKEN_AXES, None)), balance

    return run_block


def recomputing(
    execution: Execution, run_block: Callable[..., Any], is_scanned: bool = True
) -> Callable[..., Any]:
    if execution.recompute == "none":
        return run_block
    policy = jax.checkpoint_policies.save_only_these_names(routing.SAVED, *_KEPT[execution.recompute])
    return jax.checkpoint(run_block, policy=policy, prevent_cse=not is_scanned)


def embed_rows(
    config: ModelConfig, execution: Execution, params: Params, tokens: jax.Array, positions: jax.Array
) -> jax.Array:
    # Looked up as the table is split, and then sent to its rows. Unguided, XLA may gather the whole batch.
    tokens, positions = (constrain(a, execution.mesh, ("batch", "expert"), None) for a in (tokens, positions))
    x = constrain(
        embed(config, params, tokens, positions, execution.dtype),
        execution.mesh,
        ("batch", "expert"),
        None,
        WEIGHT_AXES,
    )
    return constrain(x, execution.mesh, ROW_AXES, TOKEN_AXES, None)


def finish(config: ModelConfig, params: Params, x: jax.Array) -> jax.Array:
    """The last norm. Scaling its output scales the logits."""
    return norm(config, params, FINAL_NORM, x) * config.logit_scale


def embed(
    config: ModelConfig, params: Params, tokens: jax.Array, positions: jax.Array, dtype: str
) -> jax.Array:
    x = params[EMBEDDINGS][tokens].astype(dtype) * jnp.asarray(config.embedding_scale, dtype)
    return x if config.rope else x + params[POSITIONS][positions].astype(dtype)


def block_weights(
    config: ModelConfig, execution: Execution, params: Params, frozen: bool
) -> tuple[dict[str, jax.Array], Params]:
    """The stacks to scan over, and those that every block takes whole.

    Experts' kernels are read in place where they can be: slicing them out would take as long as using them.
    """
    stacks = {path: array for path, array in params.items() if path.startswith(BLOCK)}
    if config.local:
        stacks[LOCAL] = jnp.array(config.local)[block_order(config, execution)]
    banks = [path for path, weight in weights(config).items() if weight.is_bank and not weight.is_adapter]
    held = config.layers // execution.pipeline.stages if execution.pipeline else config.layers
    in_place = (
        axis_size(execution.mesh.shape, WEIGHT_AXES) == config.layers // held
        and config.ffw % execution.mesh.shape["model"] == 0
    )
    if execution.quantization or not (
        banks and frozen and in_place and stacks[banks[0]].dtype == execution.dtype
    ):
        return stacks, {}
    whole = {path: stacks.pop(path) for path in banks}
    return stacks | {LAYER: jnp.arange(config.layers) % held}, whole


def output_table(config: ModelConfig, params: Params, dtype: str) -> jax.Array:
    """The head as (vocab, hidden)."""
    return (params[EMBEDDINGS] if config.tied_head else params[HEAD].T).astype(dtype)


def logits(config: ModelConfig, params: Params, hidden: jax.Array) -> jax.Array:
    table = output_table(config, params, hidden.dtype.name)
    return soft_cap(
        jnp.einsum("...h,vh->...v", hidden, table, preferred_element_type=jnp.float32), config.logit_cap
    )
