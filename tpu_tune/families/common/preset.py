"""A family's KerasHub form, and the config fields and variable names that most backbones share.

Nothing here imports KerasHub, or builds what a file names.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.layers import attention_of, linear_factor, linear_rope, mlp_of, rope_of
from tpu_tune.families.common.stored_tensors import DimGroups, StoredTensor, is_bias, stored_tensors
from tpu_tune.families.common.tokenizer_class import TokenizerClass
from tpu_tune.families.common.towers import Towers
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.rope import Rope
from tpu_tune.model.weight import Weight
from tpu_tune.model.weight_table import EMBEDDINGS, HEAD

MODULES = {
    "pre_attention_norm": "_self_attention_layernorm",
    "attention/query": "_self_attention_layer/_query_dense",
    "attention/key": "_self_attention_layer/_key_dense",
    "attention/value": "_self_attention_layer/_value_dense",
    "attention/attention_output": "_self_attention_layer/_output_dense",
    "attention/query_norm": "_self_attention_layer/_query_dense_layer_norm",
    "attention/key_norm": "_self_attention_layer/_key_dense_layer_norm",
    "pre_ffw_norm": "_feedforward_layernorm",
    "ffw_gating": "_feedforward_gate_dense",
    "ffw_gating_2": "_feedforward_intermediate_dense",
    "ffw_linear": "_feedforward_output_dense",
}
_EMBEDDING_VARIABLES = {
    EMBEDDINGS: "layers/reversible_embedding/vars/0",
    HEAD: "layers/reversible_embedding/vars/1",
}


class _StoredScalar(StoredTensor):
    """A variable without dimensions, for a weight that holds one value."""

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def part(self, tensor: np.ndarray, weight: Weight) -> np.ndarray:
        return tensor.reshape(weight.shape)

    def tensors(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [arrays[0].reshape(())]


@dataclass(frozen=True, kw_only=True)
class KerasHubFamily:
    """One backbone of KerasHub: its config in both directions, its variables' names and its tokenizers.

    In an HDF5 file, Keras names a layer's group after its class, and those inside it after its attributes.
    """

    backbone: str
    """The name of the class."""
    model_types: tuple[str, ...]
    """Those of transformers that this backbone stands for."""
    read_config: Callable[[ConfigReader], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]]
    """Need not check that the backbone can hold the model: `families.describe_preset` reads it back."""
    layer_group: str
    final_norm_group: str
    modules: Mapping[str, str]
    """The group inside a layer for each `Weight.module` or `Weight.name`, or the variable itself where a
    group has several."""
    tokenizers: Mapping[str, TokenizerClass]
    """By the name of the class. An export takes the first that fits."""
    heads_first: bool = False
    """Whether query, key and value kernels have our order. Otherwise `hidden` comes first."""
    caveat: Callable[[ModelConfig], str | None] = lambda _: None
    """What KerasHub gets wrong in such a model."""
    task_caveat: Callable[[ConfigReader, ModelConfig], str | None] | None = None
    """The same, by the config in `task.json`, where a task has fields that change the logits."""
    generation_caveat: str | None = None
    """What KerasHub gets wrong when it generates, although the backbone's logits are right."""
    template_switches: Callable[[ModelConfig, str], tuple[str, ...]] = lambda _model, _name: ()
    """The variables of the family's chat template that are true for such a model and preset name."""
    outer_variables: Callable[[ModelConfig], Mapping[str, str]] = lambda _: {}
    """By `Weight.name`, the variables outside the layers that are not where most backbones have them."""
    unread_variables: Callable[[ModelConfig], Collection[str]] = lambda _: ()
    """Those that a preset may hold although they change no output."""
    towers: type[Towers] | None = None

    def storage(self, model: ModelConfig) -> list[StoredTensor]:
        outer = {**_EMBEDDING_VARIABLES, **self.outer_variables(model)}
        return [
            _StoredScalar(stored.pattern, stored.parts, ()) if stored.groups == (("scalar",),) else stored
            for stored in stored_tensors(model, lambda weight: self._pattern(weight, outer), self._groups)
        ]

    def towers_of(self, config: dict[str, Any], name: str) -> Towers | None:
        """Those of the model `name`, by its preset's `config.json`, if it has any."""
        return self.towers.of_preset(config, name) if self.towers else None

    def _pattern(self, weight: Weight, outer: Mapping[str, str]) -> str:
        if not weight.stacked:
            return outer.get(weight.name, f"layers/{self.final_norm_group}/vars/0")
        variable = self.modules.get(weight.name) or self.modules[weight.module]
        if "vars/" not in variable:
            variable += "/vars/1" if is_bias(weight) else "/vars/0"
        return f"layers/{self.layer_group}{{suffix}}/{variable}"

    def _groups(self, weight: Weight) -> DimGroups:
        is_swapped = weight.dims[1:] == ("hidden", "head_dim") and not self.heads_first
        dims = weight.inputs + weight.outputs if is_swapped else weight.dims
        return tuple((dim,) for dim in dims)


def serialized(class_name: str, config: dict[str, Any], module: str = "models") -> dict[str, Any]:
    """One of KerasHub's objects, as Keras writes it."""
    return {
        "module": f"keras_hub.{module}",
        "class_name": class_name,
        "config": config,
        "registered_name": f"keras_hub>{class_name}",
    }


def read_depth(config: ConfigReader) -> int:
    return config.count("num_layers")


def read_model(
    config: ConfigReader, layers: Iterable[LayerConfig], *, max_positions: int, tied_head: bool
) -> ModelConfig:
    """No backbone states its positions, and not all state whether the head is tied, so the family does."""
    return ModelConfig(
        vocab=config.count("vocabulary_size"),
        hidden=config.count("hidden_dim"),
        max_positions=max_positions,
        layers=tuple(layers),
        norm=Norm(config.number("layer_norm_epsilon", 1e-6)),
        tied_head=tied_head,
    )


def read_attention(config: ConfigReader, rope: Rope) -> Attention:
    hidden, heads = config.count("hidden_dim"), config.count("num_query_heads")
    return Attention(
        heads=heads, kv_heads=config.kv_heads(heads), head_dim=config.head_dim(hidden // heads), rope=rope
    )


def read_mlp(config: ConfigReader) -> Mlp:
    return Mlp(width=config.count("intermediate_dim"))


def read_rope(config: ConfigReader) -> Rope:
    theta = config.number("rope_max_wavelength", 10_000)
    return linear_rope(theta, config.number("rope_scaling_factor", 1.0))


def write_model(model: ModelConfig) -> dict[str, Any]:
    """The fields of `read_model`, `read_attention` and `read_mlp`, but for `head_dim`, which some lack."""
    attention = attention_of(model)
    return {
        "vocabulary_size": model.vocab,
        "num_layers": len(model.layers),
        "hidden_dim": model.hidden,
        "num_query_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "intermediate_dim": mlp_of(model).width,
        "layer_norm_epsilon": model.norm.epsilon,
    }


def write_rope(model: ModelConfig) -> dict[str, Any]:
    rope = rope_of(model)
    return {"rope_max_wavelength": rope.theta, "rope_scaling_factor": linear_factor(rope)}
