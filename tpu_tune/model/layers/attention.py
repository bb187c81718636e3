"""Causal self-attention: multi-head, grouped-query or multi-query, with or without a sliding window."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.model.layers.cache import CacheArray, LayerCache
from tpu_tune.model.layers.cost import DeviceShare, SublayerCost
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.rope import Rope, Rotation
from tpu_tune.model.layers.scope import VARIANT, LayerScope
from tpu_tune.model.layers.sublayer import Mixer, SublayerOutput
from tpu_tune.model.weight import Role, Weight
from tpu_tune.ops import attention, costs, tuning
from tpu_tune.ops.sequence_layout import SequenceLayout, causal
from tpu_tune.sharding.mesh import ROW_AXES

_OUTPUT = "attention/attention_output"
_CACHE_AXES = (ROW_AXES, ("model", "fsdp"), ("model", "fsdp"), None)
"""Axes that the rows or heads cannot use split the slots, so that one prompt's cache is sharded too."""


class _Variants(NamedTuple):
    windows: tuple[int | None, ...]
    rotations: tuple[Rotation, ...]
    """One for each variant, or one for all, or none."""


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = Rope()
    window: int | None = None
    """How many tokens, itself included, a token attends to."""
    qkv_bias: bool = False
    output_bias: bool = False
    query_key_norm: bool = False
    scale: float | None = None
    """Of the scores, in place of 1 / √head_dim."""
    soft_cap: float | None = None
    """Scores become cap · tanh(score / cap)."""

    LORA_TARGETS: ClassVar = {
        "query": ("q_proj", "c_attn"),
        "key": ("k_proj", "c_attn"),
        "value": ("v_proj", "c_attn"),
        "attention_output": ("o_proj", "c_proj"),
    }

    def __post_init__(self) -> None:
        if self.scale == self.head_dim**-0.5:  # Equal layers get equal configs.
            object.__setattr__(self, "scale", None)

    def weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        for name in ("query", "key") if self.query_key_norm else ():
            yield from norm.weights(f"attention/{name}_norm", head_dim=self.head_dim)
        for kernel in self._kernels(hidden):
            yield kernel
            has_bias = self.output_bias if kernel.module == _OUTPUT else self.qkv_bias
            if has_bias:
                yield kernel.bias()

    def _kernels(self, hidden: int) -> list[Weight]:
        """Query, key, value and output, with their dimensions in the order of KerasHub's Gemma."""
        queries = {"heads": self.heads, "hidden": hidden, "head_dim": self.head_dim}
        keys = {"kv_heads": self.kv_heads, "hidden": hidden, "head_dim": self.head_dim}
        output = {"heads": self.heads, "head_dim": self.head_dim, "hidden": hidden}
        return [
            Weight.of("attention/query/kernel", Role.PROJECTION, ("hidden",), **queries),
            Weight.of("attention/key/kernel", Role.PROJECTION, ("hidden",), **keys),
            Weight.of("attention/value/kernel", Role.PROJECTION, ("hidden",), **keys),
            Weight.of(f"{_OUTPUT}/kernel", Role.PROJECTION, ("heads", "head_dim"), **output),
        ]

    def scan_key(self) -> Hashable:
        """Local and global layers share a program, whatever their windows and rotary frequencies."""
        return dataclasses.replace(self, window=None, rope=self.rope and Rope())

    def prepare(self, variants: Sequence["Attention"], layout: SequenceLayout) -> _Variants:
        ropes = [variant.rope for variant in variants if variant.rope]
        if len(set(ropes)) == 1:
            ropes = ropes[:1]
        return _Variants(
            tuple(variant.window for variant in variants),
            tuple(rope.rotation(layout.positions, self.head_dim) for rope in ropes),
        )

    def forward(self, layer: LayerScope, x: jax.Array) -> SublayerOutput:
        query, key, value = self._queries_keys_values(layer, x)
        windows, variant = layer.prepared.windows, layer.params.get(VARIANT)
        cache = layer.cache
        if cache:
            end = (0, 0, cache.slot, 0)
            cache = cache.write("keys", key, end).write("values", value, end)
            allowed = _allowed_in_cache(cache, x.shape[1], windows, variant)
            attended = attention.attend(
                query, cache.read("keys"), cache.read("values"), allowed, self.soft_cap
            )
        else:
            attended = attention.attention(
                query,
                key,
                value,
                variant,
                layout=layer.layout,
                mesh=layer.execution.mesh,
                target=layer.execution.target,
                windows=windows,
                cap=self.soft_cap,
            )
        return SublayerOutput([layer.project(_OUTPUT, attended)], cache=cache)

    def _queries_keys_values(self, layer: LayerScope, x: jax.Array) -> list[jax.Array]:
        """Each (rows, its heads, tokens, head_dim). The queries are scaled."""
        rotations = layer.prepared.rotations
        if len(rotations) > 1:
            rotations = [
                jax.tree.map(lambda *each: jax.lax.select_n(layer.params[VARIANT], *each), *rotations)
            ]

        def rotated(y: jax.Array, scale: float) -> jax.Array:
            return rotations[0](y, scale) if rotations else y * scale

        def query_or_key(module: str, scale: float) -> jax.Array:
            if not (self.query_key_norm or layer.has_dora(module)):
                return checkpoint_name(rotated(layer.project(module, x), scale), "qkv")
            # The gradients of a norm and of DoRA need their inputs, so those are saved and not the result.
            y = layer.project(module, x, saved_as="qkv")
            return rotated(layer.normalize(f"{module}_norm", y) if self.query_key_norm else y, scale)

        return [
            query_or_key("attention/query", self.scale or self.head_dim**-0.5),
            query_or_key("attention/key", 1.0),
            layer.project("attention/value", x, saved_as="qkv"),
        ]

    def cache_arrays(self, rows: int, slots: int, dtype: str) -> dict[str, CacheArray]:
        array = CacheArray((rows, self.kv_heads, slots, self.head_dim), dtype, _CACHE_AXES)
        return {"keys": array, "values": array}

    def decoding_bytes(self, cache_shapes: Mapping[str, tuple[int, ...]], tokens: int) -> int:
        """The float32 scores."""
        return math.prod(cache_shapes["keys"][:-1]) * (4 * tokens * self.heads // self.kv_heads)

    def cost(self, device: DeviceShare, has_post_norm: bool) -> SublayerCost:
        """The factors count the trips to HBM or the copies of an array, as fitted to the compiler."""
        heads = device.local(self.heads)
        kv_heads = max(1, self.kv_heads * heads / self.heads)
        *inputs, output = self._kernels(device.hidden)
        matmuls = [device.matmul(kernel, "qkv", kv_heads=kv_heads) for kernel in inputs]

        # A TPU pads a narrow head to whole lanes.
        padded_dim = max(self.head_dim, tuning.LANES) if device.tpu.is_tpu else self.head_dim
        head_bytes = device.tokens * device.itemsize * padded_dim
        query_bytes = device.tokens * device.itemsize * heads * self.head_dim
        attended_heads = device.rows * math.ceil(heads / device.seq_axis)  # Each of them has whole rows.
        is_fused = tuning.has_fused_attention(device.tpu, device.itemsize)
        score_bytes = 0 if is_fused else 4 * attended_heads * device.seq_len**2
        score_traffic = 0 if is_fused else 11 * device.tokens * device.seq_len * heads
        return SublayerCost(
            matmuls=(*matmuls, device.matmul(output, "residual")),
            saved_bytes={
                "qkv": (heads + 2 * kv_heads) * head_bytes,
                "attention": heads * head_bytes,
                "others": 2 * query_bytes + 2 * score_bytes,
            },
            working_bytes=2 * query_bytes + 3 * score_bytes,
            streamed_bytes=11 * (heads + kv_heads) * head_bytes * device.streaming_passes + score_traffic,
            kernels=costs.Price(kernels=self._kernel_seconds(device, attended_heads, is_fused)),
            collective_seconds=self._sequence_parallel_seconds(device, heads, kv_heads),
        )

    def _kernel_seconds(self, device: DeviceShare, heads: int, is_fused: bool) -> float:
        chip, tokens, runs_twice = device.tpu.chip, device.seq_len, device.recomputes("attention")
        if not is_fused:  # Two matmuls forward and four backward, and the scores again unless they are saved.
            matmuls = 7 if device.recomputes("others") else 6
            if runs_twice:
                matmuls += 1
            return (
                matmuls * heads * costs.matmul_seconds(chip, tokens, tokens, self.head_dim, device.itemsize)
            )
        matmuls = sum(costs.SPLASH_MATMULS.values()) + (costs.SPLASH_MATMULS["fwd"] if runs_twice else 0)
        block = tuning.splash_block(tokens)
        reach = math.ceil((self.window or tokens) / block) + 1
        return costs.splash_seconds(chip, matmuls, heads, tokens, self.head_dim, block, reach)

    def _sequence_parallel_seconds(self, device: DeviceShare, heads: int, kv_heads: float) -> float:
        """The kernel's inputs and output change hands forward, backward, and once more to be recomputed."""
        devices = device.seq_axis
        if devices == 1:
            return 0
        sent_kv_heads = max(kv_heads, devices) if heads % devices == 0 else heads
        size = 2 * (heads + sent_kv_heads) * device.tokens * self.head_dim * device.itemsize
        return 3 * costs.all_to_all_seconds(device.tpu, size, devices)


def _allowed_in_cache(
    cache: LayerCache, tokens: int, windows: Sequence[int | None], variant: jax.Array | None
) -> jax.Array:
    """(rows, new tokens, slots)."""
    new_slots, all_slots = cache.slot + jnp.arange(tokens), jnp.arange(cache.stacks["keys"].shape[-2])
    masks = [causal(new_slots, all_slots, window) for window in windows]
    mask = masks[0] if variant is None else jax.lax.select_n(variant, *masks)
    return mask & (all_slots >= cache.starts[:, None, None])
