"""Qwen3-MoE: Qwen3's form with many narrow experts."""

from typing import Any

from tpu_tune.families import llama, qwen3
from tpu_tune.families.config import Config, experts_fields
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig

_MODULES = qwen3.MODULES | {
    "decoder_block/router": "model.layers.{}.mlp.gate",
    "decoder_block/experts/ffw_gating": "model.layers.{}.mlp.experts.{expert}.gate_proj",
    "decoder_block/experts/ffw_gating_2": "model.layers.{}.mlp.experts.{expert}.up_proj",
    "decoder_block/experts/ffw_linear": "model.layers.{}.mlp.experts.{expert}.down_proj",
}


def _read_spec(config: Config) -> ModelConfig:
    if config.count("decoder_sparse_step", 1) != 1:
        config.refuse("decoder_sparse_step", "tpu-tune needs experts in every block")
    if not config.switch("use_qk_norm", True):
        config.refuse("use_qk_norm", "this family always normalizes queries and keys")
    config.get("max_window_layers")  # This family's window covers every block.
    window = config.optional_count("sliding_window", 4096)
    fields = llama.common_fields(config, max_positions=32_768, kv_heads=4)
    fields["ffw"] = config.count("moe_intermediate_size", 768)
    return ModelConfig(
        **fields,
        **llama.attention_biases(config),
        window=window if config.switch("use_sliding_window", False) else None,
        query_key_norm=True,
        experts=config.experts(count=128, top_k=8, renormalize=config.switch("norm_topk_prob", False)),
    )


def _write_config(model_config: ModelConfig) -> dict[str, Any]:
    experts = experts_fields(model_config.experts)
    return {
        **llama.common_config(model_config),
        "num_experts": experts.pop("num_local_experts"),
        **experts,
        "moe_intermediate_size": model_config.ffw,
        "norm_topk_prob": bool(model_config.experts and model_config.experts.renormalize),
        "attention_bias": model_config.attention_bias,
        "use_sliding_window": bool(model_config.window),
        "sliding_window": model_config.window,
    }


FAMILY = Family("Qwen3MoeForCausalLM", _read_spec, _write_config, _MODULES, "mlp.experts")
