"""Generation with a sharded KV cache.

Prompts are padded on the left, so every row writes the same cache slot. They are read in fixed pieces,
and lengths and sampling settings are arguments: one program serves all prompts that fit its cache.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from tpu_tune.config.settings import SamplingSettings
from tpu_tune.console.progress_bar import ProgressBar
from tpu_tune.model import dora, forward
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.layers.cache import CacheArray
from tpu_tune.model.patterns import layer_kinds
from tpu_tune.model.weight import Params
from tpu_tune.sharding.mesh import constrain, fitting_spec

Cache = tuple[dict[str, jax.Array], ...]
"""For each kind of layer, the arrays that its mixer keeps, with a row for each of those layers in front."""

_PIECE = 32
_FEWEST_SLOTS = 512


def complete(
    config: ModelConfig,
    execution: Execution,
    params: Params,
    prompts: Sequence[Sequence[int]],
    stop_ids: Sequence[int],
    sampling: SamplingSettings,
) -> list[list[int]]:
    """The new tokens for each prompt, up to but not including a stop token, or to the last position."""
    rows = rows_at_once(len(prompts), sampling)
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    completions: dict[int, list[int]] = {}
    with ProgressBar(len(prompts)) if len(prompts) > rows else contextlib.nullcontext() as bar:
        for first in range(0, len(prompts), rows):
            group = {index: prompts[index] for index in by_length[first : first + rows]}
            completions |= _complete_batch(config, execution, params, group, rows, stop_ids, sampling)
            if bar:
                bar.show(len(completions), f"{len(completions):,} of {len(prompts):,} prompts")
    return [completions[index] for index in range(len(prompts))]


def rows_at_once(prompts: int, sampling: SamplingSettings) -> int:
    return min(sampling.batch_size, 1 << (prompts - 1).bit_length())


def most_new_tokens(config: ModelConfig, prompt_length: int, sampling: SamplingSettings) -> int:
    return max(0, min(sampling.max_new_tokens, config.max_positions - prompt_length))


def cache_slots(config: ModelConfig, prompt_lengths: Sequence[int], sampling: SamplingSettings) -> int:
    """For prompts that are completed together. They end in one slot, and the shortest may go on longest."""
    end = _prompt_end(prompt_lengths) + most_new_tokens(config, min(prompt_lengths), sampling)
    return max(_FEWEST_SLOTS, 1 << (end - 1).bit_length())


def working_bytes(config: ModelConfig, execution: Execution, rows: int, slots: int) -> int:
    """What each device needs beside the weights: its share of the cache, and one layer's working set."""
    mesh, cache, working = execution.mesh, 0, 0
    for kind in layer_kinds(config):
        shapes = {}
        for name, array in kind.config.mixer.cache_arrays(rows, slots, execution.dtype).items():
            sharding = NamedSharding(mesh, fitting_spec(mesh, array.shape, *array.axes))
            shapes[name] = sharding.shard_shape(array.shape)
            cache += len(kind.layers) * math.prod(shapes[name]) * jnp.dtype(array.dtype).itemsize
        working = max(working, kind.config.mixer.decoding_bytes(shapes, _PIECE))
    return cache + working


def _prompt_end(prompt_lengths: Sequence[int]) -> int:
    return -(-max(prompt_lengths) // _PIECE) * _PIECE


def _complete_batch(
    config: ModelConfig,
    execution: Execution,
    params: Params,
    group: dict[int, Sequence[int]],
    rows: int,
    stop_ids: Sequence[int],
    sampling: SamplingSettings,
) -> dict[int, list[int]]:
    """By each prompt's number.

    Once a text outgrows LongRoPE's short context, all its tokens rotate anew, so it is read again.
    """
    context = config.short_context or 0
    limits = {index: most_new_tokens(config, len(prompt), sampling) for index, prompt in group.items()}
    while_short = {
        index: min(limits[index], context + 1 - len(prompt)) if len(prompt) <= context else limits[index]
        for index, prompt in group.items()
    }
    run = functools.partial(_continued, config, execution, params, rows, stop_ids, sampling)
    new = run(group, while_short, sampling.seed)
    left = {i: limits[i] - len(new[i]) for i in group if len(new[i]) == while_short[i] < limits[i]}
    if left:
        more = run({index: [*group[index], *new[index]] for index in left}, left, sampling.seed ^ 2**31)
        new |= {index: new[index] + more[index] for index in left}
    return new


def _continued(
    config: ModelConfig,
    execution: Execution,
    params: Params,
    rows: int,
    stop_ids: Sequence[int],
    sampling: SamplingSettings,
    group: Mapping[int, Sequence[int]],
    most_tokens: Mapping[int, int],
    seed: int,
) -> dict[int, list[int]]:
    """By each prompt's number, which also seeds its sampling."""
    prompt_lengths = [len(prompt) for prompt in group.values()]
    prompt_end = _prompt_end(prompt_lengths)
    tokens = np.zeros((rows, cache_slots(config, prompt_lengths, sampling)), np.int32)
    starts, limits = np.full(rows, prompt_end, np.int32), np.zeros(rows, np.int32)
    seeds = np.zeros((rows, 2), np.uint32)
    for row, (index, prompt) in enumerate(group.items()):
        starts[row] -= len(prompt)
        tokens[row, starts[row] : prompt_end] = prompt
        limits[row] = most_tokens[index]
        seeds[row] = seed, index
    out, lengths = jax.device_get(
        _generate(
            config,
            execution,
            params,
            tokens,
            starts,
            (prompt_end, limits),
            np.asarray(stop_ids, np.int32),
            (seeds, float(sampling.temperature), float(sampling.top_p)),
        )
    )
    return {index: out[row, prompt_end:][: lengths[row]].tolist() for row, index in enumerate(group)}


def empty_cache(config: ModelConfig, execution: Execution, rows: int, slots: int) -> Cache:
    def zeros(array: CacheArray, layers: int) -> jax.Array:
        return constrain(jnp.zeros((layers, *array.shape), array.dtype), execution.mesh, None, *array.axes)

    cache = []
    for kind in layer_kinds(config):
        arrays = kind.config.mixer.cache_arrays(rows, slots, execution.dtype)
        cache.append({name: zeros(array, len(kind.layers)) for name, array in arrays.items()})
    return tuple(cache)


def extend(
    config: ModelConfig,
    execution: Execution,
    params: Params,
    cache: Cache,
    tokens: jax.Array,
    slot: Any,
    starts: jax.Array,
    prompt_end: Any = 0,
) -> tuple[jax.Array, Cache]:
    """Runs `tokens` (rows, n) from `slot` on. Gives the last one's output (rows, hidden) and the cache.

    `starts` (rows,) is the slot of each row's first real token, and `prompt_end` that after the prompts.
    """
    step = forward.DecodingStep(cache, slot, starts, prompt_end)
    return forward.decode(config, execution, params, tokens, step)


def sample(logits: jax.Array, keys: jax.Array, temperature: Any, top_p: Any) -> jax.Array:
    """One token for each row of `logits` (rows, vocab), with a random key for each row."""

    def nucleus(scaled: jax.Array) -> jax.Array:
        ranked = jnp.sort(scaled, axis=-1, descending=True)
        chances = jax.nn.softmax(ranked)
        needed = jnp.cumsum(chances, axis=-1) - chances < top_p
        floor = jnp.min(jnp.where(needed, ranked, jnp.inf), axis=-1, keepdims=True)
        return jnp.where(scaled >= floor, scaled, -jnp.inf)

    def draw() -> jax.Array:
        scaled = jax.lax.cond(top_p < 1, nucleus, lambda scaled: scaled, logits / temperature)
        return jax.vmap(jax.random.categorical)(keys, scaled)

    return jax.lax.cond(temperature > 0, draw, lambda: jnp.argmax(logits, axis=-1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _generate(
    config: ModelConfig,
    execution: Execution,
    params: Params,
    tokens: jax.Array,
    starts: jax.Array,
    bounds: tuple[Any, Any],
    stop_ids: jax.Array,
    sampling: tuple[jax.Array, Any, Any],
) -> tuple[jax.Array, jax.Array]:
    """Fills `tokens` (rows, slots), and also gives each row's count of new tokens.

    `bounds` are the slot after the prompts, and the most new tokens for each row.
    """
    (prompt_end, limits), (seeds, temperature, top_p) = bounds, sampling
    rows, slots = tokens.shape
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    params = dora.with_norms(config, execution, params)  # Once, and not for every token.

    def read_piece(index: jax.Array, state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        piece = jax.lax.dynamic_slice_in_dim(tokens, index * _PIECE, _PIECE, axis=1)
        return extend(config, execution, params, state[1], piece, index * _PIECE, starts, prompt_end)

    def write_token(state: Any) -> Any:
        slot, tokens, lengths, done, (hidden, cache) = state
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, slot - prompt_end)
        new = sample(forward.logits(config, params, hidden), step_keys, temperature, top_p)
        done |= jnp.isin(new, stop_ids)
        lengths += ~done
        read = extend(config, execution, params, cache, new[:, None], slot, starts)
        return slot + 1, tokens.at[:, slot].set(new), lengths, done | (lengths == limits), read

    nothing_read = (
        jnp.zeros((rows, config.hidden), execution.dtype),
        empty_cache(config, execution, rows, slots),
    )
    read = jax.lax.fori_loop(0, prompt_end // _PIECE, read_piece, nothing_read)
    _, tokens, lengths, _, _ = jax.lax.while_loop(
        lambda state: ~state[3].all(),
        write_token,
        (prompt_end, tokens, jnp.zeros(rows, jnp.int32), limits == 0, read),
    )
    # Replicated, so that every host can read them.
    return constrain(tokens, execution.mesh, None, None), constrain(lengths, execution.mesh, None)
