"""Qwen3.5 in KerasHub: one backbone for the dense models, and one for those with experts."""

import functools
import re
from dataclasses import replace
from typing import Any

from tpu_tune.families import qwen2
from tpu_tune.families.common import hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.layers import all_but_last_of, attention_of, moe_of, rope_of
from tpu_tune.families.common.tokenizer_class import TokenizerClass, word_pattern
from tpu_tune.families.qwen3_5 import architecture
from tpu_tune.families.qwen3_5.towers import MEDIA_TOKENS, Qwen35MoeTowers, Qwen35Towers
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.mlp import DOWN, GATE, UP, Mlp
from tpu_tune.model.layers.moe import SHARED_EXPERT, Moe
from tpu_tune.moe.experts import Experts

_MAX_POSITIONS = 262_144
"""No backbone states them. These are the published models'."""
_LARGEST_THAT_ANSWERS_AT_ONCE = 2048
"""The hidden size of 2B. The dense models up to it do not reason unless they are asked to."""


def _read(config: ConfigReader, has_experts: bool) -> ModelConfig:
    config.allow("vision_encoder|mrope_section")  # For text, M-RoPE's three positions are one.
    by_period = all_but_last_of(architecture.PERIOD, preset.read_depth(config))
    layers = architecture.layers(
        architecture.read_is_recurrent(config, by_period),
        architecture.read_delta_net(config),
        _read_attention(config),
        _read_moe(config) if has_experts else preset.read_mlp(config),
    )
    tied_head = config.switch("tie_word_embeddings", False)
    return architecture.with_norms(
        preset.read_model(config, layers, max_positions=_MAX_POSITIONS, tied_head=tied_head)
    )


def _read_attention(config: ConfigReader) -> Attention:
    attention, share = qwen2.read_preset_attention(config), config.number("partial_rotary_factor", 0.25)
    if share > 1:
        config.refuse("partial_rotary_factor", "it must be at most 1")
    rope = replace(preset.read_rope(config), head_share=share)
    hf_rope.check_fit(config, rope, attention.head_dim)
    return replace(attention, rope=rope)


def _read_moe(config: ConfigReader) -> Moe:
    count, top_k = config.count("num_experts"), config.count("top_k")
    if top_k > count:
        config.refuse("top_k", f"it must be from 1 to the {count} experts")
    experts = Experts(
        count, top_k, balance_weight=config.number_or_zero("router_aux_loss_coefficient", 0.001)
    )
    expert = Mlp(width=config.count("moe_intermediate_dim"))
    return architecture.mixture(experts, expert, config.count("shared_expert_intermediate_size"))


def _write_dense(model: ModelConfig) -> dict[str, Any]:
    return {
        **qwen2.write_preset(model),
        **architecture.write_mixers(model),
        "head_dim": attention_of(model).head_dim,
        "partial_rotary_factor": rope_of(model).head_share,
        "vision_encoder": None,
    }


def _write_moe(model: ModelConfig) -> dict[str, Any]:
    config, moe = _write_dense(model), moe_of(model)
    del config["intermediate_dim"]
    return config | {
        "num_experts": moe.experts.count,
        "top_k": moe.experts.top_k,
        "router_aux_loss_coefficient": moe.experts.balance_weight,
        "moe_intermediate_dim": moe.width,
        "shared_expert_intermediate_size": (moe.shared or moe).width,
    }


def _template_switches(model: ModelConfig, name: str) -> tuple[str, ...]:
    """The releases have the same sizes, so only a preset's name tells them apart."""
    found = re.match(r"qwen3_(\d)_", name, re.I)
    release = int(found[1]) if found else 5
    switches = {
        "empty_thought": not model.moe and model.hidden <= _LARGEST_THAT_ANSWERS_AT_ONCE,
        "json_arguments": release >= 6,
        "preserve_thinking": release >= 8,
    }
    return tuple(switch for switch, is_on in switches.items() if is_on)


_TOKENIZER = TokenizerClass(
    qwen2.BPE_RULES._replace(pattern=word_pattern(r"\p{N}", letters=r"\p{L}\p{M}")),
    start=None,
    end="<|im_end|>",
    template="qwen3_5",
    required_tokens=("<|endoftext|>", "<|im_start|>"),
    media_tokens=(MEDIA_TOKENS,),
)
_MODULES = preset.MODULES | {
    "pre_attention_norm": "_input_layernorm",
    "pre_ffw_norm": "_post_attention_layernorm",
    "attention/query_norm": "_self_attention_layer/_query_norm",
    "attention/key_norm": "_self_attention_layer/_key_norm",
    "recurrent/recurrent_input": "_linear_attn/in_proj_qkv",
    "recurrent/recurrent_gate": "_linear_attn/in_proj_z",
    "recurrent/recurrent_strength": "_linear_attn/in_proj_b",
    "recurrent/recurrent_step": "_linear_attn/in_proj_a",
    "recurrent/recurrent_output": "_linear_attn/out_proj",
    "recurrent/norm": "_linear_attn/norm",
    "recurrent/convolution": "_linear_attn/vars/0",
    "recurrent/step_bias": "_linear_attn/vars/1",
    "recurrent/log_rates": "_linear_attn/vars/2",
    "router": "mlp/_router_gate",
    "shared_gate": "mlp/_shared_expert_gate",
    f"experts/{GATE}": "mlp/expert_bank/vars/0",
    f"experts/{UP}": "mlp/expert_bank/vars/0",
    f"experts/{DOWN}": "mlp/expert_bank/vars/1",
    **{SHARED_EXPERT + name: f"mlp/shared_expert/{preset.MODULES[name]}" for name in (GATE, UP, DOWN)},
}

_DENSE = preset.KerasHubFamily(
    backbone="Qwen3_5Backbone",
    model_types=("qwen3_5_text", "qwen3_5"),
    read_config=functools.partial(_read, has_experts=False),
    write_config=_write_dense,
    layer_group="qwen3_5_transformer_decoder",
    final_norm_group="qwen3_5_layer_norm",
    modules=_MODULES,
    tokenizers={"Qwen3_5Tokenizer": _TOKENIZER},
    caveat=qwen2.caveat,
    generation_caveat=(
        "reads a prompt's last token twice in Qwen3.5's recurrent layers, and lets their state decay over "
        "the padding, so its generate writes other text than the model's logits give"
    ),
    template_switches=_template_switches,
    towers=Qwen35Towers,
)
_MOE = replace(
    _DENSE,
    backbone="Qwen3_5MoeBackbone",
    model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
    read_config=functools.partial(_read, has_experts=True),
    write_config=_write_moe,
    layer_group="qwen3_5_moe_transformer_decoder",
    tokenizers={"Qwen3_5MoeTokenizer": _TOKENIZER},
    towers=Qwen35MoeTowers,
)
FORMS = (_DENSE, _MOE)
