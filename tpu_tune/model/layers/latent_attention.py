"""Multi-head latent attention (MLA, arXiv 2405.04434).

One small latent vector for each token expands to the keys and values of all heads. Only the last `rope_dim`
features of a query and a key rotate, and all heads share that part of the key.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.model.layers import cached_attention
from tpu_tune.model.layers.attention import OUTPUT, QUERY, Attention, Variants
from tpu_tune.model.layers.attention_cost import LocalHeads, attention_cost
from tpu_tune.model.layers.cache import CacheArray, LayerCache
from tpu_tune.model.layers.cost import DeviceShare, SublayerCost
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import SublayerOutput
from tpu_tune.model.weight import Role, Weight
from tpu_tune.ops import attention
from tpu_tune.ops.sequence_layout import SequenceLayout
from tpu_tune.sharding.target import Target

_QUERY_DOWN, _QUERY_UP = "attention/query_down", "attention/query_up"
_DOWN, _UP = "attention/key_value_down", "attention/key_value_up"
_NORM = Norm(1e-6)
"""Of the latents, whatever the epsilon of the model's other norms."""


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """`head_dim` is that of queries and keys, and `qkv_bias` is for the projections to the latents."""

    latent_dim: int
    query_latent_dim: int | None
    """Without one, queries come straight from the input."""
    rope_dim: int
    value_dim: int

    LORA_TARGETS: ClassVar = {
        "query": ("q_proj",),
        "query_down": ("q_a_proj",),
        "query_up": ("q_b_proj", "query", "q_proj"),
        "key_value_down": ("kv_a_proj_with_mqa",),
        "key_value_up": ("kv_b_proj", "key", "value", "k_proj", "v_proj"),
        "attention_output": ("o_proj",),
    }

    @property
    def _plain_dim(self) -> int:
        """The features of a query or a key that do not rotate."""
        return self.head_dim - self.rope_dim

    def weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        if self.query_latent_dim:
            yield from _NORM.weights(f"{_QUERY_DOWN}_norm", latent=self.query_latent_dim)
        yield from _NORM.weights(f"{_DOWN}_norm", latent=self.latent_dim)
        has_bias = {_QUERY_DOWN: self.qkv_bias, _DOWN: self.qkv_bias, OUTPUT: self.output_bias}
        for kernel in self._kernels(hidden):
            yield kernel
            if has_bias.get(kernel.module):
                yield kernel.bias()

    def _kernels(self, hidden: int) -> list[Weight]:
        def kernel(module: str, inputs: tuple[str, ...], **sizes: int) -> Weight:
            return Weight.of(f"{module}/kernel", Role.PROJECTION, inputs, **sizes)

        heads, latent = self.heads, self.query_latent_dim
        queries = [kernel(QUERY, ("hidden",), heads=heads, hidden=hidden, head_dim=self.head_dim)]
        if latent:
            queries = [
                kernel(_QUERY_DOWN, ("hidden",), hidden=hidden, latent=latent),
                kernel(_QUERY_UP, ("latent",), heads=heads, latent=latent, head_dim=self.head_dim),
            ]
        key_and_value = self._plain_dim + self.value_dim
        return [
            *queries,
            kernel(_DOWN, ("hidden",), hidden=hidden, latent=self.latent_dim + self.rope_dim),
            kernel(_UP, ("latent",), heads=heads, latent=self.latent_dim, head_dim=key_and_value),
            kernel(OUTPUT, ("heads", "head_dim"), heads=heads, head_dim=self.value_dim, hidden=hidden),
        ]

    def scan_key(self) -> Hashable:
        return self

    def prepare(self, variants: Sequence[Attention], layout: SequenceLayout) -> Variants:
        assert self.rope
        return Variants((None,), (self.rope.rotation(layout, self.rope_dim),))

    def kernel_on(self, target: Target, dtype: str) -> tuple[str, str]:
        return attention.choose_kernel(target, dtype, self.head_dim, value_dim=self.value_dim)

    def forward(self, layer: LayerScope, x: jax.Array) -> SublayerOutput:
        (rotation,), scale = layer.prepared.rotations, self.scale or self.head_dim**-0.5
        query, rotary_query = jnp.split(self._queries(layer, x), [self._plain_dim], axis=-1)
        query, rotary_query = query * scale, rotation(rotary_query, scale)
        latent, rotary_key = jnp.split(layer.project(_DOWN, x, saved_as="qkv"), [self.latent_dim], axis=-1)
        latent, rotary_key = _NORM(layer.params, f"{_DOWN}_norm", latent), rotation(rotary_key[:, None])

        cache = layer.cache
        if cache:
            entry = jnp.concatenate([latent[:, None], rotary_key], axis=-1)
            attended, cache = self._attend_to_latents(layer, entry, query, rotary_query)
        else:
            key, value = jnp.split(layer.project(_UP, latent), [self._plain_dim], axis=-1)
            key = jnp.concatenate([key, jnp.broadcast_to(rotary_key, rotary_query.shape)], axis=-1)
            query = jnp.concatenate([query, rotary_query], axis=-1)
            attended = attention.attention(
                *(checkpoint_name(each, "qkv") for each in (query, key, value)),
                layout=layer.layout,
                mesh=layer.execution.mesh,
                target=layer.execution.target,
            )
        return SublayerOutput([layer.project(OUTPUT, attended)], cache=cache)

    def _queries(self, layer: LayerScope, x: jax.Array) -> jax.Array:
        if not self.query_latent_dim:
            return layer.project(QUERY, x)
        latent = layer.project(_QUERY_DOWN, x, saved_as="qkv")
        return layer.project(_QUERY_UP, _NORM(layer.params, f"{_QUERY_DOWN}_norm", latent))

    def _attend_to_latents(
        self, layer: LayerScope, entry: jax.Array, query: jax.Array, rotary_query: jax.Array
    ) -> tuple[jax.Array, LayerCache]:
        """The cache is never expanded. Queries go back through the keys' kernel to the latents' space, and
        the values' kernel comes after the softmax. Letters: row, head, token, feature, latent, rank."""
        dtype, size = query.dtype, self._plain_dim
        kernel = layer.kernel(f"{_UP}/kernel", dtype).astype(dtype)
        adapter, gains = layer.adapter(_UP, dtype), layer.dora_gains(_UP)
        if gains is not None:
            query = (query * gains[..., :size]).astype(dtype)
        latent_query = jnp.einsum("bntd,nld->bntl", query, kernel[..., :size])
        if adapter:
            latent_query += jnp.einsum("bntd,rnd,lr->bntl", query, adapter[1][..., :size], adapter[0])

        whole_query = jnp.concatenate([latent_query, rotary_query], axis=-1)
        latent = entry[..., : self.latent_dim]
        mixed, cache = cached_attention.attend(
            layer, whole_query, entry, latent, (None,), latent_dim=self.latent_dim
        )

        values = jnp.einsum("bntl,nld->bntd", mixed, kernel[..., size:])
        if adapter:
            values += jnp.einsum("bntl,lr,rnd->bntd", mixed, adapter[0], adapter[1][..., size:])
        return values if gains is None else (values * gains[..., size:]).astype(dtype), cache

    def cache_arrays(self, dtype: str) -> dict[str, CacheArray]:
        """Each token's latent, and the rotary part of its key."""
        return {cached_attention.KEYS_AND_VALUES: CacheArray((1, self.latent_dim + self.rope_dim), dtype)}

    def cost(self, device: DeviceShare, has_post_norm: bool) -> SublayerCost:
        heads = device.local(self.heads)
        *inputs, output = self._kernels(device.hidden)
        matmuls = [*(device.matmul(kernel, "qkv") for kernel in inputs), device.matmul(output, "residual")]
        latents = device.tokens * ((self.query_latent_dim or 0) + self.latent_dim + self.rope_dim)
        return attention_cost(
            device, LocalHeads(heads, heads, self.head_dim, self.value_dim, None), matmuls, latents
        )
