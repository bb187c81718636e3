"""Gemma 4's mixture of experts. It runs beside the dense MLP, and each has norms of its own."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.model.layers.cost import DeviceShare, SublayerCost
from tpu_tune.model.layers.moe import Moe
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import SublayerOutput
from tpu_tune.model.weight import Role, Weight

_NORMS = ("pre_ffw_norm", "post_dense_norm", "pre_experts_norm", "post_experts_norm", "router_norm")


@dataclass(frozen=True, kw_only=True)
class MoeBesideMlp(Moe):
    """The dense MLP is `shared`. This takes the residual stream itself, with no norm in front."""

    def weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        for module in _NORMS:
            yield from norm.weights(module, hidden=hidden)
        yield Weight.of("router/per_expert_scale", Role.SCALE, experts=self.experts.count)
        yield from super().weights(hidden, norm)

    def forward(self, layer: LayerScope, x: jax.Array) -> SublayerOutput:
        assert self.shared
        dense = functools.reduce(
            jnp.add, self.shared.forward(layer, layer.normalize("pre_ffw_norm", x)).terms
        )
        router_input = layer.normalize("router_norm", x) * x.shape[-1] ** -0.5
        routed, balance = self._routed(layer, layer.normalize("pre_experts_norm", x), router_input)
        terms = [
            layer.normalize("post_dense_norm", checkpoint_name(dense, "residual")),
            layer.normalize("post_experts_norm", checkpoint_name(routed, "residual")),
        ]
        return SublayerOutput(terms, balance=balance)

    def cost(self, device: DeviceShare, has_post_norm: bool) -> SublayerCost:
        cost = super().cost(device, has_post_norm)
        size = device.tokens * device.hidden * device.itemsize
        return dataclasses.replace(
            cost,
            saved_bytes={**cost.saved_bytes, "residual": 2 * size / device.model_axis},
            streamed_bytes=cost.streamed_bytes + 10 * size,
        )
