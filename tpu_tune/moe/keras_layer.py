"""The mixture of experts as a Keras layer."""

from operator import index
from typing import Any, Literal

import jax
import keras

from tpu_tune.moe import standalone
from tpu_tune.moe.experts import Experts
from tpu_tune.moe.routing import nudged_bias
from tpu_tune.sharding.mesh import require_jax_backend

_ROUTING_ARGUMENTS = ("top_k", "scores", "renormalize", "balance_weight", "z_weight", "bias_rate")


@keras.saving.register_keras_serializable(package="tpu_tune")
class MixtureOfExperts(keras.layers.Layer):
    """A gated feed-forward (..., hidden) -> (..., hidden), in which each token uses `top_k` of `experts`.

    Under `ModelParallel` with the layout "moe", the mesh axis `expert` splits the experts and tokens travel
    to them. Masked tokens go to no expert. In training, the router's losses are added to the model's, and
    `load` holds the last batch's tokens for each expert. docs/moe.md describes the arguments.
    """

    def __init__(
        self,
        experts: int,
        top_k: int,
        width: int,
        *,
        activation: str = "silu",
        scores: Literal["softmax", "sigmoid"] = "softmax",
        renormalize: bool = True,
        shared_width: int = 0,
        balance_weight: float = 0.01,
        z_weight: float = 0.0,
        bias_rate: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_jax_backend()
        super().__init__(**kwargs)
        standalone.check(width, shared_width, activation)
        self._experts = Experts(
            index(experts), index(top_k), scores, renormalize, balance_weight, z_weight, bias_rate
        )
        self._width, self._shared_width, self._activation = width, shared_width, activation
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        # The variables stay on this mesh, even after the distribution's scope has ended.
        distribution = keras.distribution.distribution()
        self._mesh = distribution.device_mesh.backend_mesh if distribution else None
        if self._mesh:
            self._experts.check_axis(self._mesh.shape.get("expert", 1))
        shapes = standalone.kernel_shapes(
            self._experts, int(input_shape[-1] or 0), self._width, self._shared_width
        )
        self.kernels = {
            name: self.add_weight(
                shape=shape,
                initializer=keras.initializers.TruncatedNormal(stddev=shape[-2] ** -0.5),
                autocast=name != "router",
                name=name,
            )
            for name, shape in shapes.items()
        }
        counters: dict[str, Any] = {
            "shape": (self._experts.count,),
            "initializer": "zeros",
            "dtype": "float32",
            "trainable": False,
            "autocast": False,
        }
        self.load = self.add_weight(name="load", **counters)
        self.bias = self.add_weight(name="router_bias", **counters) if self._experts.bias_rate else None

    def call(self, inputs: jax.Array, mask: jax.Array | None = None, training: bool = False) -> jax.Array:
        kernels = {name: variable.value for name, variable in self.kernels.items()}
        bias = None if self.bias is None else self.bias.value
        outputs, balance = standalone.apply(
            kernels, bias, inputs, mask, experts=self._experts, activation=self._activation, mesh=self._mesh
        )
        if training:
            self.add_loss(balance.own_penalty(self._experts))
            self.load.assign(balance.load)
            if self.bias is not None and self.trainable:
                self.bias.assign(nudged_bias(self._experts, self.bias.value, balance.load))
        return outputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        routing = {name: getattr(self._experts, name) for name in _ROUTING_ARGUMENTS}
        sizes = {"experts": self._experts.count, "width": self._width, "shared_width": self._shared_width}
        return super().get_config() | routing | sizes | {"activation": self._activation}
