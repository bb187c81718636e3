"""Gemma 4 in transformers: for text alone or with its towers, and the same for the `unified` models, which
have no encoders, experts or per-layer embeddings."""

import functools
from dataclasses import replace
from typing import Any

from tpu_tune.families import gemma2
from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.layers import all_but_last_of
from tpu_tune.families.gemma4 import shared_fields
from tpu_tune.families.gemma4.architecture import GLOBAL_ROPE, LOCAL_ROPE, Gemma4
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers import per_layer_input
from tpu_tune.model.layers.rope import Rope

_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def _read_text(config: ConfigReader, is_unified: bool = False) -> ModelConfig:
    config.set_defaults(_DEFAULTS | _UNIFIED_DEFAULTS if is_unified else _DEFAULTS)
    config.require("use_bidirectional_attention", None, "vision")  # Text is causal under both.
    config.allow("expert_intermediate_size")  # An earlier name, which transformers does not read.
    if is_unified:
        config.require("hidden_size_per_layer_input", 0, None)
        config.require("enable_moe_block", False, None)
    is_local = hf.read_is_local(config, all_but_last_of(6, hf.read_depth(config)))
    local_rope, global_rope = _read_ropes(config)
    local = hf.with_biases(config, hf.read_attention(config, local_rope, kv_heads=4, head_dim=256))
    model = Gemma4(
        vocab=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        max_positions=config.count("max_position_embeddings"),
        is_local=(
            *is_local[:-1],
            False,
        ),  # transformers makes the last layer global, whatever the config says.
        window=config.count("sliding_window"),
        heads=local.heads,
        kv_heads=local.kv_heads,
        global_kv_heads=local.kv_heads,
        head_dim=local.head_dim,
        local_rope=local_rope,
        global_rope=global_rope,
        attention_bias=local.qkv_bias,
        global_keys_as_values=config.switch("attention_k_eq_v", False),
        width=config.count("intermediate_size"),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        logit_cap=config.optional_number("final_logit_softcapping"),
        tied_head=config.switch("tie_word_embeddings", True),
    )
    model = shared_fields.with_shared_keys(config, _with_global_heads(config, model))
    model = shared_fields.with_experts(config, model, "top_k_experts", "moe_intermediate_size")
    model = shared_fields.with_per_layer_input(config, model)
    hf_rope.check_fit(config, global_rope, model.global_head_dim)
    return model.model_config()


def _read_ropes(config: ConfigReader) -> tuple[Rope, Rope]:
    if config.get("rope_scaling"):
        config.refuse("rope_scaling", "Gemma 4 takes its rotation from rope_parameters alone")
    if not config.get("rope_parameters"):
        return LOCAL_ROPE, GLOBAL_ROPE
    return hf_rope.read_local_and_global(config, LOCAL_ROPE.theta, GLOBAL_ROPE.theta)


def _with_global_heads(config: ConfigReader, model: Gemma4) -> Gemma4:
    """Published configs state them once. transformers saves them for each layer, and then goes by those."""
    head_dim = config.count("global_head_dim", 512)
    kv_heads = config.optional_count("num_global_key_value_heads")
    sizes = {(head_dim, kv_heads if kv_heads and model.global_keys_as_values else model.kv_heads)}
    if "per_layer_config" in config:
        by_layer = config.part("per_layer_config")
        keys = {int(key): key for key in config.get("per_layer_config") or () if key.isdecimal()}
        overrides = [
            by_layer.part(keys.get(n, str(n))) for n, local in enumerate(model.is_local) if not local
        ]
        sizes = {
            (each.head_dim(model.head_dim), each.kv_heads(model.heads, model.kv_heads)) for each in overrides
        }
        if len(sizes) > 1:
            config.refuse("per_layer_config", "all global layers must have the same heads")
    head_dim, kv_heads = sizes.pop()
    if model.heads % kv_heads:
        config.refuse("num_global_key_value_heads", f"it must divide the {model.heads} attention heads")
    if head_dim % 2:
        config.refuse("global_head_dim", "rotary positions need an even head size")
    return replace(model, global_head_dim=head_dim, global_kv_heads=kv_heads)


def _write_text(config: ModelConfig) -> dict[str, Any]:
    model = Gemma4.nearest_to(config)
    return {
        "vocab_size": model.vocab,
        "hidden_size": model.hidden,
        "max_position_embeddings": model.max_positions,
        **hf.write_depth_and_types(config),
        "sliding_window": model.window,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        **_write_global_heads(model),
        "rope_parameters": {
            hf_rope.LOCAL: hf_rope.write_parameters(model.local_rope),
            hf_rope.GLOBAL: hf_rope.write_parameters(model.global_rope),
        },
        "attention_bias": model.attention_bias,
        "attention_k_eq_v": model.global_keys_as_values,
        "num_kv_shared_layers": model.shared_kv_layers,
        "intermediate_size": model.width,
        "hidden_activation": hf.write_activation(model.activation),
        "use_double_wide_mlp": model.doubles_shared_mlp,
        "enable_moe_block": bool(model.experts),
        "num_experts": model.experts or None,
        "top_k_experts": model.top_k or None,
        "moe_intermediate_size": model.expert_width or None,
        "hidden_size_per_layer_input": model.per_layer_width,
        "vocab_size_per_layer_input": model.per_layer_vocab or model.vocab,
        "rms_norm_eps": model.norm_epsilon,
        "final_logit_softcapping": model.logit_cap,
        "tie_word_embeddings": model.tied_head,
    }


def _write_global_heads(model: Gemma4) -> dict[str, Any]:
    """In both spellings."""
    own = {"head_dim": model.global_head_dim, "num_key_value_heads": model.global_kv_heads}
    return {
        "global_head_dim": model.global_head_dim,
        "num_global_key_value_heads": model.global_kv_heads,
        "per_layer_config": {str(number): own for number, local in enumerate(model.is_local) if not local},
    }


def _write_layers(model: ModelConfig) -> dict[str, Any]:
    return hf.write_depth_and_types(model) | _write_global_heads(Gemma4.nearest_to(model))


def _read_multimodal(config: ConfigReader, is_unified: bool = False) -> ModelConfig:
    config.allow(r"(vision|audio)_config|.*_token_index|vision_soft_tokens_per_image")
    model = _read_text(config.part("text_config"), is_unified)
    return replace(model, tied_head=config.switch("tie_word_embeddings", True))


def _write_multimodal(model: ModelConfig) -> dict[str, Any]:
    text = _write_text(model) | {"model_type": _TEXT.model_type}
    return {"text_config": text, "tie_word_embeddings": model.tied_head}


def _unused_keys_and_values(body: str, model: ModelConfig) -> tuple[str, ...]:
    """Published files have these for the layers that reuse another's."""
    numbers = [number for number, each in enumerate(model.attentions) if each.kv_sharing == "takes"]
    return tuple(f"{body}layers.{number}.self_attn.{letter}_" for number in numbers for letter in "kv")


_LAYER = "model.layers.{}."
_MODULES = gemma2.HF_MODULES | {
    per_layer_input.TABLE: "model.embed_tokens_per_layer",
    per_layer_input.PROJECTION: "model.per_layer_model_projection",
    per_layer_input.NORM: "model.per_layer_projection_norm",
    "per_layer_gate": _LAYER + "per_layer_input_gate",
    "per_layer_output": _LAYER + "per_layer_projection",
    "post_per_layer_input_norm": _LAYER + "post_per_layer_input_norm",
    "post_dense_norm": _LAYER + "post_feedforward_layernorm_1",
    "pre_experts_norm": _LAYER + "pre_feedforward_layernorm_2",
    "post_experts_norm": _LAYER + "post_feedforward_layernorm_2",
    "router": _LAYER + "router.proj",
}
_TENSORS = {
    "layer_scalar/scale": _LAYER + "layer_scalar",
    "router_norm/scale": _LAYER + "router.scale",
    "router/per_expert_scale": _LAYER + "router.per_expert_scale",
    "experts/ffw_gating/kernel": _LAYER + "experts.gate_up_proj",
    "experts/ffw_gating_2/kernel": _LAYER + "experts.gate_up_proj",
    "experts/ffw_linear/kernel": _LAYER + "experts.down_proj",
}
_BODY = "model.language_model."
"""In place of "model.", where there are towers."""

_TEXT = hf.HfFamily(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    read_config=_read_text,
    write_config=_write_text,
    write_layers=_write_layers,
    modules=_MODULES,
    tensors=_TENSORS,
    experts_module="experts",
    needs_start_token=True,
    spare=functools.partial(_unused_keys_and_values, "model."),
)
_MULTIMODAL = replace(
    _TEXT,
    model_type="gemma4",
    architecture="Gemma4ForConditionalGeneration",
    read_config=_read_multimodal,
    write_config=_write_multimodal,
    modules={ours: name.replace("model.", _BODY, 1) for ours, name in _MODULES.items()},
    tensors={ours: name.replace("model.", _BODY, 1) for ours, name in _TENSORS.items()},
    text_config="text_config",
    carried=("model.vision_", "model.audio_", "model.embed_vision.", "model.embed_audio."),
    spare=functools.partial(_unused_keys_and_values, _BODY),
)
_UNIFIED_TEXT = replace(
    _TEXT,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    read_config=functools.partial(_read_text, is_unified=True),
    write_config=None,
)
_UNIFIED = replace(
    _MULTIMODAL,
    model_type="gemma4_unified",
    architecture="Gemma4UnifiedForConditionalGeneration",
    read_config=functools.partial(_read_multimodal, is_unified=True),
    write_config=None,
)

FORMS = (_TEXT, _MULTIMODAL, _UNIFIED_TEXT, _UNIFIED)
