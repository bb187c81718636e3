"""GraniteMoe: Granite's form, with all of a layer's experts in two tensors.

It takes the top logits and then their softmax, which is the same as renormalizing the top of the softmax.
"""

from typing import Any

from tpu_tune.families import granite
from tpu_tune.families.common import hf
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.families.common.layers import as_experts
from tpu_tune.model.config import ModelConfig


def _read_hf(config: ConfigReader) -> ModelConfig:
    moe = as_experts(hf.read_mlp(config), hf.read_experts(config, count=8, top_k=2))
    return granite.read_hf_model(config, moe)


def _write_hf(model: ModelConfig) -> dict[str, Any]:
    return granite.write_hf(model) | hf.write_experts(model) | {"mlp_bias": False}


_HF_MODULES = hf.MODULES | {
    "router": "model.layers.{}.block_sparse_moe.router.layer",
    "experts/ffw_gating": "model.layers.{}.block_sparse_moe.input_linear",
    "experts/ffw_gating_2": "model.layers.{}.block_sparse_moe.input_linear",
    "experts/ffw_linear": "model.layers.{}.block_sparse_moe.output_linear",
}
HF = hf.HfFamily(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    read_config=_read_hf,
    write_config=_write_hf,
    modules=_HF_MODULES,
    experts_module="block_sparse_moe.experts",
)

FAMILY = Family(hf=(HF,))
