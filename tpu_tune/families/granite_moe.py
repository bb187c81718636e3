"""GraniteMoe: Llama's form with four multipliers, and all of a block's experts in two tensors.

It takes the top logits and then their softmax, which is the same as renormalizing the top of the softmax.
"""

from tpu_tune.families import llama
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.spec import Spec

_MODULES = llama.MODULES | {
    "decoder_block/router": "model.layers.{}.block_sparse_moe.router.layer",
    "decoder_block/experts/ffw_gating": "model.layers.{}.block_sparse_moe.input_linear",
    "decoder_block/experts/ffw_gating_2": "model.layers.{}.block_sparse_moe.input_linear",
    "decoder_block/experts/ffw_linear": "model.layers.{}.block_sparse_moe.output_linear",
}


def _read_spec(config: Config) -> Spec:
    return Spec(
        **llama.common_fields(config, max_positions=2048),
        activation=config.activation("hidden_act", "silu"),
        tied_head=config.switch("tie_word_embeddings", False),
        attention_bias=config.switch("attention_bias", False),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        attention_scale=config.number("attention_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
        experts=config.experts(count=8, top_k=2),
    )


FAMILY = Family(_read_spec, _MODULES, "block_sparse_moe.experts")
