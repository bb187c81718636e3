"""Ministral 3: Mistral's form with YaRN, and queries that grow with their position.

It is published as `mistral3`, with a vision tower that is carried to the export. That type may also hold a
plain Mistral, as in Mistral Small 3.1.
"""

from dataclasses import replace

from tpu_tune.families import mistral
from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention, QueryGrowth
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _read_text(config: ConfigReader) -> ModelConfig:
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config.override("rope_parameters", _USUAL_ROPE)
    config.part("rope_parameters").allow("llama_4_scaling_beta")  # Our exports have both spellings.
    fields = hf_rope.parameters(config)
    beta = fields.number_or_zero("llama_4_scaling_beta")
    attention = replace(
        hf.read_attention(config, hf_rope.read(config), kv_heads=8, head_dim=128),
        window=config.optional_count("sliding_window"),
        query_growth=QueryGrowth(beta, hf_rope.read_context(config, fields)) if beta else None,
    )
    layers = [LayerConfig(attention, hf.read_mlp(config))] * hf.read_depth(config)
    return hf.read_model(config, layers, max_positions=262_144, norm_epsilon=1e-5)


def _read_multimodal(config: ConfigReader) -> ModelConfig:
    config.allow("vision_.*|image_token_index|(multimodal_)?projector_.*|spatial_merge_size")
    text = config.part("text_config")
    text.require("model_type", "mistral", "ministral3")
    model = _read_text(text) if text.get("model_type") == "ministral3" else mistral.read_hf(text)
    return replace(model, tied_head=config.switch("tie_word_embeddings", model.tied_head))


_HF_TEXT = hf.HfFamily(
    model_type="ministral3", architecture="Ministral3ForCausalLM", read_config=_read_text, modules=hf.MODULES
)
_HF_MULTIMODAL = hf.HfFamily(
    model_type="mistral3",
    architecture="Mistral3ForConditionalGeneration",
    read_config=_read_multimodal,
    modules={ours: f"language_model.{module}" for ours, module in hf.MODULES.items()},
    text_config="text_config",
    carried=("vision_tower.", "multi_modal_projector."),
    loaded_as=("language_model.model.", "model.language_model."),
    is_causal_lm=False,
)

# Published models


def _sized(*, layers: int, hidden: int, width: int, tied_head: bool = False) -> ModelConfig:
    attention = Attention(heads=32, kv_heads=8, head_dim=128, query_growth=QueryGrowth(0.1, 16_384))
    every = (LayerConfig(attention, Mlp(width=width)),) * layers
    return ModelConfig(vocab=131_072, hidden=hidden, max_positions=262_144, layers=every, tied_head=tied_head)


_ENDING = "-(base|instruct|reasoning)-2512(-bf16)?"

FAMILY = Family(
    hf=(_HF_TEXT, _HF_MULTIMODAL),
    known_sizes={
        f"mistralai/ministral-3-3b{_ENDING}": _sized(layers=26, hidden=3072, width=9216, tied_head=True),
        f"mistralai/ministral-3-8b{_ENDING}": _sized(layers=34, hidden=4096, width=14_336),
        f"mistralai/ministral-3-14b{_ENDING}": _sized(layers=40, hidden=5120, width=16_384),
    },
)
