"""Gemma 1: Llama's form with scaled embeddings, norms stored less 1, and a tanh GELU."""

from typing import Any

from tpu_tune.families import llama
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig


def form(hidden: int) -> dict[str, Any]:
    """What every Gemma has."""
    return {"activation": "gelu_tanh", "norm_offset": 1.0, "embedding_scale": hidden**0.5}


def _read_spec(config: Config) -> ModelConfig:
    fields = llama.common_fields(config, max_positions=8192, kv_heads=16, head_dim=256, tied_head=True)
    fields |= form(fields["hidden"]) | llama.attention_biases(config)
    # The first releases say "gelu" but were trained with the tanh form, and transformers corrects that too.
    if (named := config.activation("hidden_act", "gelu")) != "gelu":
        fields["activation"] = named
    if config.get("hidden_activation") and config.activation("hidden_activation", "") != fields["activation"]:
        config.refuse("hidden_activation", "it disagrees with hidden_act; make the two the same")
    return ModelConfig(**fields)


def write_config(model_config: ModelConfig) -> dict[str, Any]:
    config = llama.common_config(model_config)
    return config | {"hidden_activation": config["hidden_act"], "attention_bias": model_config.attention_bias}


FAMILY = Family("GemmaForCausalLM", _read_spec, write_config, llama.MODULES)
