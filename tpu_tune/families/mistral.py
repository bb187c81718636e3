"""Mistral: Llama's form with a sliding attention window."""

from tpu_tune.families import llama
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.spec import Spec


def _read_spec(config: Config) -> Spec:
    has_window = config.get("sliding_window", 4096) is not None
    return Spec(
        **llama.common_fields(config, max_positions=131_072, kv_heads=8),
        activation=config.activation("hidden_act", "silu"),
        tied_head=config.switch("tie_word_embeddings", False),
        window=config.count("sliding_window", 4096) if has_window else None,
    )


FAMILY = Family(_read_spec, llama.MODULES)
