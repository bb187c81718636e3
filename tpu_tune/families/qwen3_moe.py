"""Qwen3-MoE: Llama's form with normalized queries and keys, and many narrow experts."""

from tpu_tune.families import llama
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.spec import Spec

_MODULES = llama.MODULES | {
    "decoder_block/attention/query_norm": "model.layers.{}.self_attn.q_norm",
    "decoder_block/attention/key_norm": "model.layers.{}.self_attn.k_norm",
    "decoder_block/router": "model.layers.{}.mlp.gate",
    "decoder_block/experts/ffw_gating": "model.layers.{}.mlp.experts.{expert}.gate_proj",
    "decoder_block/experts/ffw_gating_2": "model.layers.{}.mlp.experts.{expert}.up_proj",
    "decoder_block/experts/ffw_linear": "model.layers.{}.mlp.experts.{expert}.down_proj",
}


def _read_spec(config: Config) -> Spec:
    if config.count("decoder_sparse_step", 1) != 1:
        config.refuse("decoder_sparse_step", "tpu-tune needs experts in every block")
    if not config.switch("use_qk_norm", True):
        config.refuse("use_qk_norm", "this family always normalizes queries and keys")
    config.get("max_window_layers")  # This family's window covers every block.
    window = config.get("sliding_window", 4096)
    has_window = config.switch("use_sliding_window", False) and window
    fields = llama.common_fields(config, max_positions=32_768, kv_heads=4)
    fields["ffw"] = config.count("moe_intermediate_size", 768)
    return Spec(
        **fields,
        activation=config.activation("hidden_act", "silu"),
        tied_head=config.switch("tie_word_embeddings", False),
        attention_bias=config.switch("attention_bias", False),
        window=config.count("sliding_window", 4096) if has_window else None,
        query_key_norm=True,
        experts=config.experts(count=128, top_k=8, renormalize=config.switch("norm_topk_prob", False)),
    )


FAMILY = Family(_read_spec, _MODULES, "mlp.experts")
