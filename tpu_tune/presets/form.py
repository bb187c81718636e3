"""What one of KerasHub's backbones provides: its config in both directions, and its weights' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tpu_tune.families.config import Config
from tpu_tune.families.storage import Groups, Stored, stored_tensors
from tpu_tune.model.config import BLOCK, EMBEDDINGS, HEAD, ModelConfig, Weight


@dataclass(frozen=True, kw_only=True)
class Form:
    model_types: tuple[str, ...]
    """Those of transformers that this backbone stands for."""
    read_spec: Callable[[Config], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]]
    block: str
    final_norm: str
    """Keras files a layer under its class's name, and what is inside it under the attributes' names."""
    layers: Mapping[str, str]
    """The group inside a block for each of our layers, or a variable's own name where a group has several."""
    tokenizers: tuple[str, ...]
    heads_first: bool = False
    """Whether query, key and value kernels have our order. Otherwise `hidden` comes first."""
    caveat: Callable[[ModelConfig], str | None] = lambda _: None
    """What KerasHub gets wrong in such a model."""

    def storage(self, model_config: ModelConfig) -> list[Stored]:
        return stored_tensors(model_config, self._name, self._groups)

    def _name(self, weight: Weight) -> str:
        if weight.path in (EMBEDDINGS, HEAD):
            return f"layers/reversible_embedding/vars/{int(weight.path == HEAD)}"
        if not weight.stacked:
            return f"layers/{self.final_norm}/vars/0"
        group = self.layers[weight.layer.removeprefix(BLOCK)]
        variable = group if "/vars/" in group else f"{group}/vars/{int(weight.name == 'bias')}"
        return f"layers/{self.block}{{suffix}}/{variable}"

    def _groups(self, weight: Weight) -> Groups:
        swapped = weight.dims[1:] == ("hidden", "head_dim") and not self.heads_first
        return tuple((dim,) for dim in (weight.inputs + weight.outputs if swapped else weight.dims))


def sizes(config: Config, max_positions: int) -> dict[str, Any]:
    """The spec's fields that every backbone spells alike. None states its positions, so the family does."""
    hidden, heads = config.count("hidden_dim"), config.heads("num_query_heads", "num_key_value_heads")
    return heads | {
        "vocab": config.count("vocabulary_size"),
        "layers": config.count("num_layers"),
        "hidden": hidden,
        "head_dim": config.head_dim(hidden // heads["heads"]),
        "ffw": config.count("intermediate_dim"),
        "norm_epsilon": config.number("layer_norm_epsilon", 1e-6),
        "max_positions": max_positions,
    }


def sizes_config(model_config: ModelConfig) -> dict[str, Any]:
    return {
        "vocabulary_size": model_config.vocab,
        "num_layers": model_config.layers,
        "hidden_dim": model_config.hidden,
        "num_query_heads": model_config.heads,
        "num_key_value_heads": model_config.kv_heads,
        "intermediate_dim": model_config.ffw,
        "layer_norm_epsilon": model_config.norm_epsilon,
    }


def serialized(class_name: str, config: dict[str, Any], module: str = "models") -> dict[str, Any]:
    """One of KerasHub's objects, as Keras writes it."""
    return {
        "module": f"keras_hub.{module}",
        "class_name": class_name,
        "config": config,
        "registered_name": f"keras_hub>{class_name}",
    }
