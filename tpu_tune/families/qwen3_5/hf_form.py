"""Qwen3.5 in transformers: dense or with experts, for text alone or with its vision tower."""

import functools
from dataclasses import replace
from typing import Any

from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.layers import all_but_last_of, attention_of, rope_of
from tpu_tune.families.qwen3_5 import architecture
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.mlp import DOWN, GATE, UP, Mlp
from tpu_tune.model.layers.moe import SHARED_EXPERT, Moe


def _read_text(config: ConfigReader, has_experts: bool) -> ModelConfig:
    config.allow("mtp_.*|mamba_ssm_dtype")  # Our state is float32, whatever that says.
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "swish", "silu")
    config.set_defaults({"partial_rotary_factor": 0.25})
    for spelling in ("rope_parameters", "rope_scaling"):  # For text, M-RoPE's three positions are one.
        config.part(spelling).allow("mrope_section|mrope_interleaved")
    rope = hf_rope.read(config, may_be_partial=True)
    attention = hf.read_attention(config, rope, kv_heads=2 if has_experts else 4, head_dim=256)
    by_period = all_but_last_of(
        config.count("full_attention_interval", architecture.PERIOD), hf.read_depth(config)
    )
    mlp = _read_moe(config) if has_experts else hf.read_mlp(config)
    layers = architecture.layers(
        architecture.read_is_recurrent(config, by_period),
        replace(architecture.read_delta_net(config), activation=mlp.activation),
        hf.with_biases(config, attention),
        mlp,
    )
    return architecture.with_norms(hf.read_model(config, layers, max_positions=32_768))


def _read_moe(config: ConfigReader) -> Moe:
    config.allow("intermediate_size")  # No layer is dense.
    config.require("norm_topk_prob", True)
    config.require("decoder_sparse_step", 1)
    expert = Mlp(
        width=config.count("moe_intermediate_size", 512), activation=config.activation("hidden_act", "silu")
    )
    experts = hf.read_experts(config, count=256, top_k=8)
    return architecture.mixture(experts, expert, config.count("shared_expert_intermediate_size", 512))


def _write_text(model: ModelConfig) -> dict[str, Any]:
    rope = rope_of(model)
    config = hf.write_model(model) | architecture.write_mixers(model)
    del config["rope_theta"], config["rope_scaling"]
    config["rope_parameters"] = {"partial_rotary_factor": rope.head_share} | hf_rope.write_parameters(rope)
    if model.moe and model.moe.shared:
        config |= hf.write_experts(model, count_field="num_experts")
        config |= {
            "moe_intermediate_size": model.moe.width,
            "shared_expert_intermediate_size": model.moe.shared.width,
        }
    return config | {"attention_bias": attention_of(model).qkv_bias}


def _read_multimodal(config: ConfigReader, has_experts: bool) -> ModelConfig:
    config.allow("vision_config|language_model_only")
    model = _read_text(config.part("text_config"), has_experts)
    return replace(model, tied_head=config.switch("tie_word_embeddings", model.tied_head))


def _write_multimodal(model: ModelConfig, text_type: str) -> dict[str, Any]:
    return {
        "text_config": _write_text(model) | {"model_type": text_type},
        "tie_word_embeddings": model.tied_head,
    }


_MODULES_IN_A_LAYER = {
    "recurrent/recurrent_input": "linear_attn.in_proj_qkv",
    "recurrent/recurrent_gate": "linear_attn.in_proj_z",
    "recurrent/recurrent_strength": "linear_attn.in_proj_b",
    "recurrent/recurrent_step": "linear_attn.in_proj_a",
    "recurrent/recurrent_output": "linear_attn.out_proj",
    "recurrent/convolution": "linear_attn.conv1d",
    "recurrent/norm": "linear_attn.norm",
    "router": "mlp.gate",
    "shared_gate": "mlp.shared_expert_gate",
    **{SHARED_EXPERT + ours: f"mlp.shared_expert.{theirs}" for ours, theirs in hf.MLP_PROJECTIONS.items()},
}
_TENSORS_IN_A_LAYER = {
    "recurrent/log_rates": "linear_attn.A_log",
    "recurrent/step_bias": "linear_attn.dt_bias",
    f"experts/{GATE}/kernel": "mlp.experts.gate_up_proj",
    f"experts/{UP}/kernel": "mlp.experts.gate_up_proj",
    f"experts/{DOWN}/kernel": "mlp.experts.down_proj",
}
_SPLIT_EXPERTS = {
    f"experts/{ours}/kernel": f"mlp.experts.{{expert}}.{theirs}.weight"
    for ours, theirs in hf.MLP_PROJECTIONS.items()
}
_ALONE, _BESIDE_VISION = "model.", "model.language_model."
"""How the language model's names start. `AutoModelForCausalLM` loads either as the first."""


def _form(body: str, **fields: Any) -> hf.HfFamily:
    def in_layers(names: dict[str, str]) -> dict[str, str]:
        return {ours: f"{body}layers.{{}}.{theirs}" for ours, theirs in names.items()}

    usual = {ours: name.replace("model.", body, 1) for ours, name in hf.MODULES.items()}
    return hf.HfFamily(
        write_layers=lambda model: hf.write_depth(model) | architecture.write_mixers(model),
        modules=usual | in_layers(_MODULES_IN_A_LAYER),
        tensors=in_layers(_TENSORS_IN_A_LAYER),
        split_experts=in_layers(_SPLIT_EXPERTS),
        experts_module="mlp.experts",
        spare=lambda _: ("mtp.",),
        other_body=_BESIDE_VISION if body == _ALONE else _ALONE,
        **fields,
    )


def _forms(model_type: str, name: str, has_experts: bool) -> tuple[hf.HfFamily, hf.HfFamily]:
    text = _form(
        _ALONE,
        model_type=f"{model_type}_text",
        architecture=f"{name}ForCausalLM",
        read_config=functools.partial(_read_text, has_experts=has_experts),
        write_config=_write_text,
    )
    multimodal = _form(
        _BESIDE_VISION,
        model_type=model_type,
        architecture=f"{name}ForConditionalGeneration",
        read_config=functools.partial(_read_multimodal, has_experts=has_experts),
        write_config=functools.partial(_write_multimodal, text_type=text.model_type),
        text_config="text_config",
        carried=("model.visual.",),
        is_causal_lm=False,
    )
    return text, multimodal


FORMS = (
    *_forms("qwen3_5", "Qwen3_5", has_experts=False),
    *_forms("qwen3_5_moe", "Qwen3_5Moe", has_experts=True),
)
