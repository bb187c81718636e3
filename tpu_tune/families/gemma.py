"""Gemma 1: Llama's form with scaled embeddings, norms stored less 1, and a tanh GELU."""

from tpu_tune.families import llama
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.spec import Spec
from tpu_tune.ops.activations import Activation


def _read_spec(config: Config) -> Spec:
    fields = llama.common_fields(config, max_positions=8192, kv_heads=16, head_dim=256)
    # The first releases say "gelu" but were trained with the tanh form, and transformers corrects that too.
    named = config.activation("hidden_act", "gelu")
    activation: Activation = "gelu_tanh" if named == "gelu" else named
    if config.get("hidden_activation") and config.activation("hidden_activation", "") != activation:
        config.refuse("hidden_activation", "it disagrees with hidden_act; make the two the same")
    return Spec(
        **fields,
        activation=activation,
        norm_offset=1.0,
        embedding_scale=fields["hidden"] ** 0.5,
        tied_head=config.switch("tie_word_embeddings", True),
        attention_bias=config.switch("attention_bias", False),
    )


FAMILY = Family(_read_spec, llama.MODULES)
