"""GraniteMoe: Granite's form, with all of a block's experts in two tensors.

It takes the top logits and then their softmax, which is the same as renormalizing the top of the softmax.
"""

from typing import Any

from tpu_tune.families import granite, llama
from tpu_tune.families.config import Config, experts_fields
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig

_MODULES = llama.MODULES | {
    "decoder_block/router": "model.layers.{}.block_sparse_moe.router.layer",
    "decoder_block/experts/ffw_gating": "model.layers.{}.block_sparse_moe.input_linear",
    "decoder_block/experts/ffw_gating_2": "model.layers.{}.block_sparse_moe.input_linear",
    "decoder_block/experts/ffw_linear": "model.layers.{}.block_sparse_moe.output_linear",
}


def _read_spec(config: Config) -> ModelConfig:
    return ModelConfig(**granite.common_fields(config), experts=config.experts(count=8, top_k=2))


def _write_config(model_config: ModelConfig) -> dict[str, Any]:
    return granite.write_config(model_config) | experts_fields(model_config.experts) | {"mlp_bias": False}


FAMILY = Family("GraniteMoeForCausalLM", _read_spec, _write_config, _MODULES, "block_sparse_moe.experts")
