"""The backbone's named layers. Each holds its variables and can be called alone.

The backbone itself does not call them: it runs one loop over the stacked weights of all blocks.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tpu_tune.api.keras.inputs import sequence_layout
from tpu_tune.api.keras.unsupported import Refusals
from tpu_tune.api.keras.variables import ShardedVariable, StackRow
from tpu_tune.errors import UserError
from tpu_tune.model import forward
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.layers.per_layer_input import TABLE
from tpu_tune.model.weight import FIRST_STACK, Params
from tpu_tune.model.weight_table import FINAL_NORM, POSITIONS, weights
from tpu_tune.ops.quantized import SCALES
from tpu_tune.ops.sequence_layout import SequenceLayout


class BackboneLayer(Refusals, keras.layers.Layer):
    def __init__(self, backbone: Any, name: str) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        object.__setattr__(self, "backbone", backbone)  # Or Keras would take it for a layer inside this one.
        self.held: list[ShardedVariable] = []
        self.built = True

    def holds(self, path: str) -> bool:
        return path.startswith(f"{self.name}/")

    def hold(self, variables: Mapping[str, ShardedVariable]) -> None:
        """Takes its own among `variables`. Those that are frozen now stay so, whatever `trainable` says."""
        self.held.clear()
        self.held.extend([variable for path, variable in variables.items() if self.holds(path)])

    def params(self) -> Params:
        return self.backbone.params(only=self.holds)

    def save_own_variables(self, store: Any) -> None:
        """The backbone saves them all."""

    def load_own_variables(self, store: Any) -> None:
        """The backbone loads them all."""

    def get_config(self) -> dict[str, Any]:
        return {"backbone": self.backbone, "name": self.name}  # Keras then sees that layers share it.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BackboneLayer":
        return keras.saving.deserialize_keras_object(config["backbone"]).get_layer(config["name"])

    def _like(self, *shape: int | None) -> keras.KerasTensor:
        return keras.KerasTensor(shape, self.backbone.execution.dtype)


@keras.saving.register_keras_serializable("tpu_tune")
class TokenEmbedding(BackboneLayer):
    """Ids to their embeddings, unscaled. With `reverse`, hidden states to float32 logits."""

    def call(self, inputs: Any, reverse: bool = False) -> jax.Array:
        config, dtype = self.backbone.model_config, self.backbone.execution.dtype
        if reverse:
            return forward.logits(config, self.params(), jnp.asarray(inputs, dtype) * config.logit_scale)
        plain = dataclasses.replace(config, embedding_scale=1.0, learned_positions=False)
        ids = jnp.asarray(inputs, jnp.int32)
        return forward.embed(plain, self.params(), ids, ids, dtype)

    def compute_output_spec(self, inputs: Any, reverse: bool = False) -> keras.KerasTensor:
        config = self.backbone.model_config
        if reverse:
            return keras.KerasTensor((*inputs.shape[:-1], config.vocab), "float32")
        return self._like(*inputs.shape, config.hidden)

    @property
    def embeddings(self) -> ShardedVariable:
        """(vocab, hidden)"""
        return self.held[0]


@keras.saving.register_keras_serializable("tpu_tune")
class PositionEmbedding(BackboneLayer):
    """What is added to embeddings (rows, tokens, hidden), in a model with learned positions."""

    def call(self, inputs: Any) -> jax.Array:
        self.backbone.model_config.require_positions(inputs.shape[1], "Give shorter rows.")
        table = self.params()[POSITIONS].astype(self.backbone.execution.dtype)
        return jnp.broadcast_to(table[: inputs.shape[1]], inputs.shape)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return self._like(*inputs.shape)


@keras.saving.register_keras_serializable("tpu_tune")
class PerLayerEmbedding(BackboneLayer):
    """Ids (rows, tokens) to their rows in the table of per-layer embeddings, unscaled."""

    def call(self, inputs: Any) -> jax.Array:
        return self.params()[TABLE][jnp.asarray(inputs, jnp.int32)].astype(self.backbone.execution.dtype)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return self._like(*inputs.shape, weights(self.backbone.model_config)[TABLE].shape[1])


@keras.saving.register_keras_serializable("tpu_tune")
class FinalNormalization(BackboneLayer):
    def call(self, inputs: Any) -> jax.Array:
        x = jnp.asarray(inputs, self.backbone.execution.dtype)
        return self.backbone.model_config.norm(self.params(), FINAL_NORM, x)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return self._like(*inputs.shape)


@keras.saving.register_keras_serializable("tpu_tune")
class DecoderBlock(BackboneLayer):
    """One layer on (rows, tokens, hidden). Its `variables` are whole stacks, and its `weights` its rows."""

    def __init__(self, backbone: Any, number: int) -> None:
        super().__init__(backbone, f"{FIRST_STACK}_{number}")
        self.number = number

    def holds(self, path: str) -> bool:
        return self.number in weights(self.backbone.model_config)[path.removesuffix(SCALES)].layers

    @property
    def weights(self) -> list[StackRow]:
        return [StackRow(f"{self.name}/{self._name_of(v.path)}", v, self._row(v.path)) for v in self.held]

    def call(self, inputs: Any, padding_mask: Any = None) -> jax.Array:
        config, execution = self.backbone.model_config, self.backbone.execution
        layer = config.layers[self.number]
        if not config.layers_stand_alone:
            raise UserError(
                "This model's layers pass values to later ones or take inputs of their own. Call the whole "
                "backbone."
            )
        rows = {
            f"{FIRST_STACK}/{self._name_of(path)}": stack[self._row(path)][None]
            for path, stack in self.params().items()
        }
        x = jnp.asarray(inputs, execution.dtype)
        layout = sequence_layout(x.shape[:2], {"padding_mask": padding_mask})
        return _through_one_layer(dataclasses.replace(config, layers=(layer,)), execution, rows, x, layout)

    def compute_output_spec(self, inputs: Any, padding_mask: Any = None) -> keras.KerasTensor:
        return self._like(*inputs.shape)

    def _row(self, path: str) -> int:
        return weights(self.backbone.model_config)[path.removesuffix(SCALES)].layers.index(self.number)

    @staticmethod
    def _name_of(path: str) -> str:
        return path.partition("/")[2]


@jax.jit(static_argnums=(0, 1))
def _through_one_layer(
    config: ModelConfig, execution: Execution, params: Params, x: jax.Array, layout: SequenceLayout
) -> jax.Array:
    return forward.through_layers(config, execution, params, x, layout)[0]
