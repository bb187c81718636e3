"""Gemma 4 in KerasHub."""

from dataclasses import replace
from typing import Any

from tpu_tune.families import gemma
from tpu_tune.families.common import hf, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.hf_rope import GLOBAL, LOCAL
from tpu_tune.families.common.layers import all_but_last_of, linear_factor, linear_rope
from tpu_tune.families.common.towers import numbered
from tpu_tune.families.gemma4 import shared_fields
from tpu_tune.families.gemma4.architecture import GLOBAL_ROPE, LOCAL_ROPE, Gemma4
from tpu_tune.families.gemma4.towers import MEDIA_TOKENS, Gemma4Towers
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers import per_layer_input
from tpu_tune.model.layers.rope import Rope
from tpu_tune.model.weight_table import FINAL_NORM

_LAYER_GROUP = "gemma4_text_decoder_block"


def _read(config: ConfigReader) -> ModelConfig:
    config.allow(
        "image_size|(vision|audio)_encoder|num_audio_tokens_per_clip|use_vision_bidirectional_attention"
    )
    config.allow("query_head_dim_normalize")  # No Gemma 4 scales its attention scores, whatever this says.
    config.set_defaults({"num_experts_per_token": 8})
    config.require("use_sliding_window_attention", True)
    heads = config.count("num_query_heads")
    kv_heads, head_dim = config.kv_heads(heads), config.head_dim(config.count("head_dim"))
    model = Gemma4(
        vocab=config.count("vocabulary_size"),
        hidden=config.count("hidden_dim"),
        # No backbone states them. These are the published models', of which the small ones have fewer.
        max_positions=131_072 if config.get("hidden_size_per_layer_input") else 262_144,
        is_local=_read_is_local(config),
        window=config.count("sliding_window_size", 512),
        heads=heads,
        kv_heads=kv_heads,
        global_kv_heads=kv_heads,
        head_dim=head_dim,
        local_rope=_read_rope(config, "local", LOCAL_ROPE.theta),
        width=config.count("intermediate_dim"),
        norm_epsilon=config.number("layer_norm_epsilon", 1e-6),
        logit_cap=config.optional_number("final_logit_soft_cap"),
    )
    model = shared_fields.with_shared_keys(config, _with_global_attention(config, model))
    model = shared_fields.with_experts(config, model, "num_experts_per_token", "expert_intermediate_dim")
    model = shared_fields.with_per_layer_input(config, model)
    return model.model_config()


def _read_is_local(config: ConfigReader) -> tuple[bool, ...]:
    by_pattern = all_but_last_of(config.count("sliding_window_pattern", 6), preset.read_depth(config))
    return tuple(hf.read_is_local(config, by_pattern))


def _read_rope(config: ConfigReader, kind: str, theta: float) -> Rope:
    theta = config.optional_number(f"{kind}_rope_wavelength") or theta
    return linear_rope(theta, config.number(f"{kind}_rope_scaling_factor", 1.0))


def _with_global_attention(config: ConfigReader, model: Gemma4) -> Gemma4:
    """In KerasHub, global layers with a count of key heads of their own always use the keys as values."""
    kv_heads = config.optional_count("num_global_key_value_heads")
    if kv_heads and model.heads % kv_heads:
        config.refuse("num_global_key_value_heads", f"it must divide the {model.heads} attention heads")
    head_dim = config.count("global_head_dim", model.head_dim)
    if head_dim % 2:
        config.refuse("global_head_dim", "rotary positions need an even head size")
    share = config.number("global_rope_partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and share * head_dim < 2):
        config.refuse("global_rope_partial_rotary_factor", f"it must be from 2/{head_dim} to 1")
    return replace(
        model,
        global_kv_heads=kv_heads or model.kv_heads,
        global_keys_as_values=kv_heads is not None,
        global_head_dim=head_dim,
        global_rope=replace(_read_rope(config, "global", GLOBAL_ROPE.theta), pair_share=share),
    )


def _write(config: ModelConfig) -> dict[str, Any]:
    model = Gemma4.nearest_to(config)
    return {
        "vocabulary_size": model.vocab,
        "hidden_dim": model.hidden,
        "num_layers": len(model.is_local),
        "layer_types": [LOCAL if is_local else GLOBAL for is_local in model.is_local],
        "sliding_window_size": model.window,
        "num_query_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "num_global_key_value_heads": model.global_kv_heads if model.global_keys_as_values else None,
        "head_dim": model.head_dim,
        "global_head_dim": model.global_head_dim,
        "local_rope_wavelength": model.local_rope.theta,
        "local_rope_scaling_factor": linear_factor(model.local_rope),
        "global_rope_wavelength": model.global_rope.theta,
        "global_rope_scaling_factor": linear_factor(model.global_rope),
        "global_rope_partial_rotary_factor": model.global_rope.pair_share,
        "num_kv_shared_layers": model.shared_kv_layers,
        "intermediate_dim": model.width,
        "use_double_wide_mlp": model.doubles_shared_mlp,
        "enable_moe_block": bool(model.experts),
        "num_experts": model.experts or None,
        "num_experts_per_token": model.top_k or None,
        "expert_intermediate_dim": model.expert_width or None,
        "hidden_size_per_layer_input": model.per_layer_width,
        "vocab_size_per_layer_input": model.per_layer_vocab or None,
        "layer_norm_epsilon": model.norm_epsilon,
        "final_logit_soft_cap": model.logit_cap,
        "image_size": None,
        "vision_encoder": None,
        "audio_encoder": None,
    }


def _task_caveat(task: ConfigReader, model: ModelConfig) -> str | None:
    """A `Gemma4CausalLM` may cap the logits after its backbone has."""
    cap = task.optional_number("final_logit_cap")
    if cap and cap != model.logit_cap:
        task.refuse(
            "final_logit_cap",
            "tpu-tune caps logits once, as the backbone says. Give the cap to the backbone alone, as "
            "final_logit_soft_cap",
        )
    return "caps the logits a second time, since this model's task repeats the config's cap" if cap else None


def _outer_variables(model: ModelConfig) -> dict[str, str]:
    """Keras numbers the norms in the order in which they run."""
    if not model.per_layer_input:
        return {}
    return {
        per_layer_input.TABLE: "layers/embedding/vars/0",
        per_layer_input.PROJECTION: "layers/dense/vars/0",
        f"{per_layer_input.NORM}/scale": "layers/rms_normalization/vars/0",
        f"{FINAL_NORM}/scale": "layers/rms_normalization_1/vars/0",
    }


def _unread_keys_and_values(model: ModelConfig) -> list[str]:
    """Those of the layers that reuse another's. KerasHub skips them too."""
    return [
        f"layers/{numbered(_LAYER_GROUP, number)}/attention/{group}/vars/0"
        for number, attention in enumerate(model.attentions)
        if attention.kv_sharing == "takes"
        for group in ("key_dense", "key_norm", "value_dense")
    ]


FORM = preset.KerasHubFamily(
    backbone="Gemma4Backbone",
    model_types=("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
    read_config=_read,
    write_config=_write,
    layer_group=_LAYER_GROUP,
    final_norm_group="rms_normalization",
    modules={
        **gemma.KERAS_HUB.modules,
        "layer_scalar": "vars/0",
        "per_layer_gate": "per_layer_input_gate",
        "per_layer_output": "per_layer_up_proj",
        "post_per_layer_input_norm": "post_per_layer_input_norm",
        "post_dense_norm": "post_ffw_norm_dense",
        "pre_experts_norm": "pre_ffw_norm_moe",
        "post_experts_norm": "post_ffw_norm_moe_path",
        "router_norm": "moe_router/vars/0",
        "router/kernel": "moe_router/proj",
        "experts/ffw_gating": "moe_expert_bank/vars/0",
        "experts/ffw_gating_2": "moe_expert_bank/vars/1",
        "experts/ffw_linear": "moe_expert_bank/vars/2",
        "router/per_expert_scale": "moe_expert_bank/vars/3",
    },
    tokenizers={"Gemma4Tokenizer": gemma.TOKENIZER._replace(template="gemma4", media_tokens=MEDIA_TOKENS)},
    heads_first=True,
    task_caveat=_task_caveat,
    # The sizes from 12B up, which have no per-layer embeddings, end their prompts with an empty thought.
    template_switches=lambda model, _: () if model.per_layer_input else ("empty_thought",),
    outer_variables=_outer_variables,
    unread_variables=_unread_keys_and_values,
    towers=Gemma4Towers,
)
