"""Gemma 3: Gemma 2's form with normalized queries and keys, and a rotation of their own for local blocks.

Of a multimodal checkpoint the text tower is tuned, and the rest is carried to the export.
"""

import dataclasses
from typing import Any

from tpu_tune.families import gemma2, qwen3
from tpu_tune.families.config import Config, rope_fields
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig

_MODULES = qwen3.MODULES | gemma2.MODULES
# Published multimodal configs leave out every size that equals transformers' default.
_SIZES = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
}


def _read_text(config: Config) -> ModelConfig:
    config.default(_SIZES)
    rope = config.part("rope_parameters")
    local_rope = rope.part("sliding_attention").as_rope(config.number("rope_local_base_freq", 10_000.0))
    global_rope = rope.part("full_attention").as_rope(config.number("rope_theta", 1e6))
    if config.get("rope_scaling"):
        global_rope = config.part("rope_scaling").as_rope(global_rope.theta)
    if config.get("attn_logit_softcapping"):
        config.refuse("attn_logit_softcapping", "transformers ignores it in Gemma 3, and other tools do not")
    period = config.count("sliding_window_pattern", 6)
    return ModelConfig(
        **gemma2.common_fields(config, period, max_positions=131_072, rope=global_rope),
        local_rope=local_rope,
        query_key_norm=True,
        logit_cap=config.optional_number("final_logit_softcapping"),
    )


def _write_text(model_config: ModelConfig) -> dict[str, Any]:
    config = gemma2.write_config(model_config) | {"attn_logit_softcapping": None}
    local = model_config.local_rope or model_config.rope
    if local and local.scaling:  # The older spelling scales the global blocks only.
        ropes = {"sliding_attention": rope_fields(local), "full_attention": rope_fields(model_config.rope)}
        del config["rope_theta"], config["rope_scaling"]
        return config | {
            "rope_parameters": {
                kind: {
                    "rope_type": "default",
                    "rope_theta": rope["rope_theta"],
                    **(rope["rope_scaling"] or {}),
                }
                for kind, rope in ropes.items()
            }
        }
    return config | {"rope_local_base_freq": rope_fields(local)["rope_theta"]}


def _read_multimodal(config: Config) -> ModelConfig:
    config.allow(r"vision_config|mm_tokens_per_image|.*_token_index|vocab_size|hidden_size")
    text = config.part("text_config")
    if text.get("final_logit_softcapping"):
        text.refuse("final_logit_softcapping", "transformers ignores it in a multimodal Gemma 3")
    return dataclasses.replace(_read_text(text), tied_head=config.switch("tie_word_embeddings", True))


def _write_multimodal(model_config: ModelConfig) -> dict[str, Any]:
    return {
        "text_config": _write_text(model_config) | {"model_type": "gemma3_text"},
        "tie_word_embeddings": model_config.tied_head,
    }


TEXT = Family("Gemma3ForCausalLM", _read_text, _write_text, _MODULES)
MULTIMODAL = Family(
    "Gemma3ForConditionalGeneration",
    _read_multimodal,
    _write_multimodal,
    {layer: f"language_model.{module}" for layer, module in _MODULES.items()},
    carried=("vision_tower.", "multi_modal_projector."),
    loaded_as=("language_model.model.", "model.language_model."),
)
