"""KerasHub's Qwen2, Qwen3 and Qwen3-MoE backbones."""

from typing import Any

from tpu_tune.families.config import Config
from tpu_tune.model.config import ModelConfig
from tpu_tune.moe.experts import Experts, or_placeholder
from tpu_tune.presets import llama
from tpu_tune.presets.form import Form, sizes, sizes_config

_LAYERS = llama.LAYERS | {
    "attention/query_norm": "_self_attention_layer/_query_dense_layer_norm",
    "attention/key_norm": "_self_attention_layer/_key_dense_layer_norm",
    "router": "mlp/_sparse_feedforward_gate_dense",
    "experts/ffw_gating": "mlp/expert_bank/vars/0",
    "experts/ffw_gating_2": "mlp/expert_bank/vars/0",
    "experts/ffw_linear": "mlp/expert_bank/vars/1",
}
_POSITIONS = 32_768


def _fields(config: Config, tied_head: bool) -> dict[str, Any]:
    window = config.optional_count("sliding_window_size")
    return sizes(config, _POSITIONS) | {
        "rope": llama.rope(config),
        "tied_head": config.switch("tie_word_embeddings", tied_head),
        "window": window if window and window < _POSITIONS else None,  # Its default spans every position.
    }


def _config(model_config: ModelConfig) -> dict[str, Any]:
    return {
        **sizes_config(model_config),
        **llama.rope_config(model_config),
        "tie_word_embeddings": model_config.tied_head,
        "sliding_window_size": model_config.window,
    }


def _read_qwen2(config: Config) -> ModelConfig:
    fields = _fields(config, tied_head=True)
    if not config.switch("use_sliding_window_attention", False):
        fields["window"] = None
    return ModelConfig(**fields, attention_bias=True)


def _read_experts(config: Config) -> ModelConfig:
    if config.count("decoder_sparse_step", 1) != 1:
        config.refuse("decoder_sparse_step", "tpu-tune needs experts in every block")
    experts = Experts(
        config.count("num_experts"),
        config.count("top_k", 4),
        renormalize=config.switch("norm_top_k_prob", False),
        balance_weight=config.weight("router_aux_loss_coefficient", 0.001),
    )
    fields = _fields(config, tied_head=False)
    fields["ffw"] = config.count("moe_intermediate_dim")
    return ModelConfig(**fields, query_key_norm=True, experts=experts)


def _write_experts(model_config: ModelConfig) -> dict[str, Any]:
    experts = or_placeholder(model_config.experts)
    return _config(model_config) | {
        "head_dim": model_config.head_dim,
        "moe_intermediate_dim": model_config.ffw,
        "num_experts": experts.count,
        "top_k": experts.top_k,
        "norm_top_k_prob": experts.renormalize,
        "router_aux_loss_coefficient": experts.balance_weight,
    }


def _caveat(model_config: ModelConfig) -> str | None:
    if model_config.window:
        return "ignores a Qwen's sliding window on JAX"
    if model_config.query_key_norm and model_config.norm_epsilon != 1e-5:
        return "takes 1e-05 as the epsilon of Qwen3's query and key norms, whatever the config says"
    return None


def _form(name: str, **given: Any) -> Form:
    return Form(
        block=f"{name}_transformer_decoder",
        final_norm=f"{name}_layer_norm",
        layers=_LAYERS,
        caveat=_caveat,
        **given,
    )


QWEN2 = _form(
    "qwen",
    model_types=("qwen2",),
    read_spec=_read_qwen2,
    write_config=lambda model_config: (
        _config(model_config) | {"use_sliding_window_attention": bool(model_config.window)}
    ),
    tokenizers=("QwenTokenizer",),
)
QWEN3 = _form(
    "qwen3",
    model_types=("qwen3",),
    read_spec=lambda config: ModelConfig(**_fields(config, tied_head=True), query_key_norm=True),
    write_config=lambda model_config: _config(model_config) | {"head_dim": model_config.head_dim},
    tokenizers=("Qwen3Tokenizer",),
)
QWEN3_MOE = _form(
    "qwen3_moe",
    model_types=("qwen3_moe",),
    read_spec=_read_experts,
    write_config=_write_experts,
    tokenizers=("Qwen3MoeTokenizer",),
)
