"""Phi-3 and Phi-4: Mistral's form with fused projections, partial rotation and LongRoPE."""

from dataclasses import replace

from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp


def _read_hf(config: ConfigReader) -> ModelConfig:
    config.set_defaults({"original_max_position_embeddings": 4096, "max_position_embeddings": 4096})
    config.allow("original_max_position_embeddings")
    config.require("full_attn_mod", 1)
    config.require("interpolate_factor", 1)
    scaling = hf_rope.parameters(config)
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # What the first releases called it.
        scaling.override("rope_type", "longrope")
    attention = replace(
        hf.read_attention(config, hf_rope.read(config, may_be_partial=True)),
        window=config.optional_count("sliding_window"),
    )
    layers = [LayerConfig(attention, hf.read_mlp(config))] * hf.read_depth(config)
    return hf.read_model(config, layers, max_positions=4096, norm_epsilon=1e-5)


_HF = hf.HfFamily(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    read_config=_read_hf,
    modules={
        **hf.MODULES,
        **{f"attention/{name}": "model.layers.{}.self_attn.qkv_proj" for name in ("query", "key", "value")},
        **dict.fromkeys(("ffw_gating", "ffw_gating_2"), "model.layers.{}.mlp.gate_up_proj"),
    },
)

# Published models

_PHI_4 = ModelConfig(
    vocab=100_352,
    hidden=5120,
    max_positions=16_384,
    layers=(LayerConfig(Attention(heads=40, kv_heads=10, head_dim=128), Mlp(width=17_920)),) * 40,
    tied_head=False,
)

FAMILY = Family(hf=(_HF,), known_sizes={r"microsoft/phi-4": _PHI_4})
