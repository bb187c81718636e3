"""The whole decoder as pure functions. The Keras model, the train step and decoding all run these."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpu_tune.cost.pipeline import Pipeline
from tpu_tune.cost.tuning import ffw_pieces
from tpu_tune.model import stages
from tpu_tune.model.block import LAYER, LOCAL, Context, Params, block, norm, rotations
from tpu_tune.model.spec import BLOCK, EMBEDDINGS, FINAL_NORM, HEAD, POSITIONS, Spec, weights
from tpu_tune.model.variables import trained_paths
from tpu_tune.moe import routing
from tpu_tune.ops import attention
from tpu_tune.ops.activations import soft_cap
from tpu_tune.ops.matmul import Rounding
from tpu_tune.settings import Exchange, Recompute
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
    rounding: Rounding | None = None
    exchange: Exchange | None = None
    exchange_chunks: int = 1
    pipeline: Pipeline | None = None
    """Without one, `stage` splits rows and weights as `fsdp` does."""


def hidden_states(
    spec: Spec, how: Execution, params: Params, tokens: jax.Array, positions: jax.Array, segments: jax.Array
) -> tuple[jax.Array, routing.Balance | None]:
    """What the head takes (rows, tokens, hidden) for inputs (rows, tokens), and every layer's balance."""
    # Outside a checkpoint, JAX might save a copy of the whole stacks for every block.
    stacks, whole = block_weights(spec, how, params, frozen=bool(spec.lora) and how.recompute != "none")
    x = embed_rows(spec, how, params, tokens, positions)
    if how.pipeline:
        trained = {path: stacks.pop(path) for path in trained_paths(spec) if path in stacks}
        x, balance = stages.through_stages(
            how.pipeline,
            how.mesh,
            functools.partial(block_function, spec, how),
            functools.partial(recomputing, how),
            (trained, stacks, whole),
            x,
            positions,
            segments,
        )
    else:
        run_block = recomputing(how, block_function(spec, how, whole, positions, segments))
        x, balance = jax.lax.scan(run_block, x, stacks)
    return finish(spec, params, constrain(x, how.mesh, ROW_AXES, TOKEN_AXES, None)), balance


def block_order(spec: Spec, how: Execution) -> np.ndarray:
    """The block at each place of the stacks, and of the balance."""
    return np.array(how.pipeline.order(spec.layers) if how.pipeline else range(spec.layers))


def block_function(
    spec: Spec, how: Execution, whole: Params, positions: jax.Array, segments: jax.Array
) -> stages.RunBlock:
    """One block for training, as a function of its input and its own weights."""
    attend = functools.partial(
        attention.attention,
        segments=segments,
        mesh=how.mesh,
        target=how.target,
        window=spec.window,
        cap=spec.attention_cap,
    )
    pieces = ffw_pieces(spec.ffw, how.mesh.shape["model"]) if how.target.is_tpu else 1

    def split(x: jax.Array, axes: tuple[Axes, ...]) -> jax.Array:
        return constrain(x, how.mesh, ROW_AXES, *axes)

    context = Context(
        how.mesh,
        how.target,
        rotations(spec, positions),
        segments != 0,
        split,
        pieces,
        how.rounding,
        moves_weights=True,
        exchange=how.exchange,
        exchange_chunks=how.exchange_chunks,
    )

    def run_block(x: jax.Array, sliced: Params) -> tuple[jax.Array, routing.Balance | None]:
        x, balance = block(spec, {**sliced, **whole}, split(x, (TOKEN_AXES, None)), context, attend)
        return split(x, (TOKEN_AXES, None)), balance

    return run_block


def recomputing(how: Execution, run_block: Callable[..., Any], is_scanned: bool = True) -> Callable[..., Any]:
    if how.recompute == "none":
        return run_block
    policy = jax.checkpoint_policies.save_only_these_names(routing.SAVED, *_KEPT[how.recompute])
    return jax.checkpoint(run_block, policy=policy, prevent_cse=not is_scanned)


def embed_rows(
    spec: Spec, how: Execution, params: Params, tokens: jax.Array, positions: jax.Array
) -> jax.Array:
    # Looked up as the table is split, and then sent to its rows. Unguided, XLA may gather the whole batch.
    tokens, positions = (constrain(a, how.mesh, ("batch", "expert"), None) for a in (tokens, positions))
    x = constrain(
        embed(spec, params, tokens, positions, how.dtype), how.mesh, ("batch", "expert"), None, WEIGHT_AXES
    )
    return constrain(x, how.mesh, ROW_AXES, TOKEN_AXES, None)


def finish(spec: Spec, params: Params, x: jax.Array) -> jax.Array:
    """The last norm. Scaling its output scales the logits."""
    return norm(spec, params, FINAL_NORM, x) * spec.logit_scale


def embed(spec: Spec, params: Params, tokens: jax.Array, positions: jax.Array, dtype: str) -> jax.Array:
    x = params[EMBEDDINGS][tokens].astype(dtype) * jnp.asarray(spec.embedding_scale, dtype)
    return x if spec.rope else x + params[POSITIONS][positions].astype(dtype)


def block_weights(
    spec: Spec, how: Execution, params: Params, frozen: bool
) -> tuple[dict[str, jax.Array], Params]:
    """The stacks to scan over, and those that every block takes whole.

    Experts' kernels are read in place where they can be: slicing them out would take as long as using them.
    """
    stacks = {path: array for path, array in params.items() if path.startswith(BLOCK)}
    if spec.local:
        stacks[LOCAL] = jnp.array(spec.local)[block_order(spec, how)]
    banks = [path for path, weight in weights(spec).items() if weight.is_bank and not weight.is_adapter]
    held = spec.layers // how.pipeline.stages if how.pipeline else spec.layers
    in_place = (
        axis_size(how.mesh.shape, WEIGHT_AXES) == spec.layers // held
        and spec.ffw % how.mesh.shape["model"] == 0
    )
    if how.rounding or not (banks and frozen and in_place and stacks[banks[0]].dtype == how.dtype):
        return stacks, {}
    whole = {path: stacks.pop(path) for path in banks}
    return stacks | {LAYER: jnp.arange(spec.layers) % held}, whole


def output_table(spec: Spec, params: Params, dtype: str) -> jax.Array:
    """The head as (vocab, hidden)."""
    return (params[EMBEDDINGS] if spec.tied_head else params[HEAD].T).astype(dtype)


def logits(spec: Spec, params: Params, hidden: jax.Array) -> jax.Array:
    table = output_table(spec, params, hidden.dtype.name)
    return soft_cap(
        jnp.einsum("...h,vh->...v", hidden, table, preferred_element_type=jnp.float32), spec.logit_cap
    )
