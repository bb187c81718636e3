"""Gemma 3: Gemma 2's form with normalized queries and keys, and a rotation of their own for local layers.

Of a multimodal checkpoint the language model is tuned, and the vision tower is carried to the export.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpu_tune.families import gemma, gemma2
from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import (
    all_but_last_of,
    attention_of,
    linear_factor,
    linear_rope,
    local_and_global,
    local_rope_of,
    rope_of,
)
from tpu_tune.families.common.tokenizer_class import MediaTokens
from tpu_tune.families.common.towers import TRANSPOSED, TensorPair, TokenId, Towers, numbered
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.mlp import Mlp

_PERIOD = 6
_GLOBAL_THETA, _LOCAL_THETA = 1e6, 10_000.0

# Hugging Face

# Published multimodal configs leave out every size that equals transformers' default.
_DEFAULT_SIZES = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
}


def _read_text(config: ConfigReader) -> ModelConfig:
    config.set_defaults(_DEFAULT_SIZES)
    local_rope, global_rope = hf_rope.read_local_and_global(
        config,
        config.number("rope_local_base_freq", _LOCAL_THETA),
        config.number("rope_theta", _GLOBAL_THETA),
    )
    if config.get("attn_logit_softcapping"):
        config.refuse("attn_logit_softcapping", "transformers ignores it in Gemma 3, and other tools do not")
    model = gemma2.read_hf_model(
        config,
        replace(gemma2.read_hf_attention(config, global_rope), query_key_norm=True),
        period=config.count("sliding_window_pattern", _PERIOD),
        max_positions=131_072,
        local_rope=local_rope,
    )
    return replace(model, logit_cap=config.optional_number("final_logit_softcapping"))


def _write_text(model: ModelConfig) -> dict[str, Any]:
    config = gemma2.write_hf(model) | {"attn_logit_softcapping": None}
    local_rope = local_rope_of(model)
    if not local_rope.scaling:  # The older spelling scales the global layers only.
        return config | {"rope_local_base_freq": local_rope.theta}
    del config["rope_theta"], config["rope_scaling"]
    by_type = {
        hf_rope.LOCAL: hf_rope.write_parameters(local_rope),
        hf_rope.GLOBAL: hf_rope.write_parameters(rope_of(model)),
    }
    return config | {"rope_parameters": by_type}


def _read_multimodal(config: ConfigReader) -> ModelConfig:
    config.allow(r"vision_config|mm_tokens_per_image|.*_token_index|vocab_size|hidden_size")
    text = config.part("text_config")
    if text.get("final_logit_softcapping"):
        text.refuse("final_logit_softcapping", "transformers ignores it in a multimodal Gemma 3")
    return replace(_read_text(text), tied_head=config.switch("tie_word_embeddings", True))


def _write_multimodal(model: ModelConfig) -> dict[str, Any]:
    return {
        "text_config": _write_text(model) | {"model_type": "gemma3_text"},
        "tie_word_embeddings": model.tied_head,
    }


_HF_TEXT = hf.HfFamily(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    read_config=_read_text,
    write_config=_write_text,
    modules=gemma2.HF_MODULES,
    write_layers=hf.write_depth_and_types,
)
_HF_MULTIMODAL = hf.HfFamily(
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    read_config=_read_multimodal,
    write_config=_write_multimodal,
    modules={ours: f"language_model.{module}" for ours, module in _HF_TEXT.modules.items()},
    write_layers=_HF_TEXT.write_layers,
    text_config="text_config",
    carried=("vision_tower.", "multi_modal_projector."),
    loaded_as=("language_model.model.", "model.language_model."),
)

# The vision tower

# For each of KerasHub's sizes, Hugging Face's name and its default.
_TOWER_SIZES = {
    "image_size": ("image_size", 224),
    "patch_size": ("patch_size", 16),
    "num_heads": ("num_attention_heads", 12),
    "hidden_dim": ("hidden_size", 768),
    "num_layers": ("num_hidden_layers", 12),
    "intermediate_dim": ("intermediate_size", 3072),
}
_IMAGE_TOKENS = MediaTokens(
    "has_vision_tokens",
    {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<img>"},
)
_TOWER_GROUP = "layers/gemma3_vision_encoder/"
_TOWER_LAYER = (
    ("layer_norm_1", "layer_norm1", None),
    ("layer_norm_2", "layer_norm2", None),
    ("attn/query_proj", "self_attn.q_proj", TRANSPOSED),
    ("attn/key_proj", "self_attn.k_proj", TRANSPOSED),
    ("attn/value_proj", "self_attn.v_proj", TRANSPOSED),
    ("attn/out_proj", "self_attn.out_proj", TRANSPOSED),
    ("mlp_dense_1", "mlp.fc1", TRANSPOSED),
    ("mlp_dense_2", "mlp.fc2", TRANSPOSED),
)


class _SiglipTower(Towers):
    MODEL_TYPE = "gemma3"

    def __init__(self, backbone: ConfigReader, name: str) -> None:
        super().__init__(backbone, name)
        self._encoder = backbone.part("vision_encoder").part("config")

    @classmethod
    def backbone_fields(cls, hf_config: ConfigReader, hidden: int) -> dict[str, Any]:
        tower = hf_config.part("vision_config")
        if tower.activation("hidden_act", "gelu_pytorch_tanh") != "gelu_tanh":
            tower.refuse("hidden_act", "KerasHub's vision encoder has a tanh GELU. Use --format hf")
        encoder: dict[str, Any] = {
            keras: tower.count(field, default) for keras, (field, default) in _TOWER_SIZES.items()
        }
        tokens_a_side = math.isqrt(hf_config.count("mm_tokens_per_image", 256))
        encoder |= {
            "pool_size": encoder["image_size"] // encoder["patch_size"] // tokens_a_side,
            "output_dim": hidden,
            "layer_norm_epsilon": tower.number("layer_norm_eps", 1e-6),
        }
        return {
            "image_size": encoder["image_size"],
            "vision_encoder": preset.serialized("Gemma3VisionEncoder", encoder),
        }

    def in_hf_config(self, config: dict[str, Any], token_id: TokenId) -> dict[str, Any]:
        tower: dict[str, Any] = {
            field: self._encoder.count(keras) for keras, (field, _) in _TOWER_SIZES.items()
        }
        tower |= {
            "model_type": "siglip_vision_model",
            "vision_use_head": False,
            "layer_norm_eps": self._encoder.number("layer_norm_epsilon", 1e-6),
        }
        return config | {"vision_config": tower, "mm_tokens_per_image": self._tokens_per_image()}

    def tensor_pairs(self) -> Iterator[TensorPair]:
        def weight_and_bias(group: str, module: str, axes: tuple[int, ...] | None = None) -> list[TensorPair]:
            group = f"{_TOWER_GROUP}layers/gemma3_vision_encoder_block/{group}"
            module = f"vision_tower.vision_model.{module}"
            return [
                TensorPair(f"{group}/vars/0", f"{module}.weight", axes),
                TensorPair(f"{group}/vars/1", f"{module}.bias"),
            ]

        yield from weight_and_bias(
            "vision_embeddings/patch_embedding", "embeddings.patch_embedding", (3, 2, 0, 1)
        )
        positions, _ = weight_and_bias(
            "vision_embeddings/position_embedding", "embeddings.position_embedding"
        )
        yield positions
        for number in range(self._encoder.count("num_layers")):
            layer = numbered("resblocks/gemma3_vision_encoder_layer", number)
            for group, module, axes in _TOWER_LAYER:
                yield from weight_and_bias(f"{layer}/{group}", f"encoder.layers.{number}.{module}", axes)
        yield from weight_and_bias("encoder_layer_norm", "post_layernorm")
        output, projector = f"{_TOWER_GROUP}layers/gemma3_vision_output", "multi_modal_projector"
        yield TensorPair(
            f"{output}/vision_soft_embedding_norm/vars/0", f"{projector}.mm_soft_emb_norm.weight"
        )
        yield TensorPair(
            f"{output}/vision_input_projection/vars/0", f"{projector}.mm_input_projection_weight"
        )

    def hf_processor_files(self, preprocessor: ConfigReader) -> dict[str, dict[str, Any]]:
        side = self._encoder.count("image_size")
        processor = {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "size": {"height": side, "width": side},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "image_seq_length": self._tokens_per_image(),
        }
        return {"preprocessor_config.json": processor}

    def preprocessor_fields(self, tokenizer: ConfigReader, hf_processor: ConfigReader) -> dict[str, Any]:
        """Gemma 3 takes pixels from -1 to 1."""
        if not tokenizer.get(_IMAGE_TOKENS.switch):
            return {}
        side = self._encoder.count("image_size")
        converter = {"image_size": [side, side], "scale": 1 / 127.5, "offset": -1.0}
        return {
            "image_converter": preset.serialized("Gemma3ImageConverter", converter, "layers"),
            "num_vision_tokens_per_image": self._tokens_per_image(),
        }

    def _plain_name(self, name: str) -> str:
        return name.replace("vision_model.", "")

    def _is_never_read(self, name: str) -> bool:
        return ".head." in name  # SigLIP's pooling head.

    def _tokens_per_image(self) -> int:
        patches_a_side = self._encoder.count("image_size") // self._encoder.count("patch_size")
        return (patches_a_side // self._encoder.count("pool_size")) ** 2


# KerasHub


def _read_preset(config: ConfigReader) -> ModelConfig:
    config.allow("image_size|vision_encoder")
    global_rope = linear_rope(_GLOBAL_THETA, config.number("global_rope_scaling_factor", 1.0))
    local_rope = linear_rope(_LOCAL_THETA, config.number("local_rope_scaling_factor", 1.0))
    attention = replace(
        gemma.read_preset_attention(config, global_rope),
        query_key_norm=config.switch("use_query_key_norm", True),
    )
    is_local = all_but_last_of(_PERIOD, preset.read_depth(config))
    return gemma.read_preset_model(
        config,
        local_and_global(attention, is_local, gemma.read_preset_window(config, 1024), local_rope),
        width=config.count("intermediate_dim"),
        max_positions=131_072 if global_rope.scaling else 32_768,
    )


def _write_preset(model: ModelConfig) -> dict[str, Any]:
    return gemma.write_preset(model) | {
        "use_query_key_norm": attention_of(model).query_key_norm,
        "global_rope_scaling_factor": linear_factor(rope_of(model)),
        "local_rope_scaling_factor": linear_factor(local_rope_of(model)),
        "image_size": None,
        "vision_encoder": None,
    }


_KERAS_HUB = replace(
    gemma.KERAS_HUB,
    backbone="Gemma3Backbone",
    model_types=("gemma3_text", "gemma3"),
    read_config=_read_preset,
    write_config=_write_preset,
    layer_group="gemma3_decoder_block",
    tokenizers={"Gemma3Tokenizer": gemma.TOKENIZER._replace(media_tokens=(_IMAGE_TOKENS,))},
    towers=_SiglipTower,
)

# Published models


def _sized(
    *, layers: int, hidden: int, heads: int, kv_heads: int, head_dim: int, width: int, window: int = 1024
) -> ModelConfig:
    attention = Attention(heads=heads, kv_heads=kv_heads, head_dim=head_dim, query_key_norm=True)
    attentions = local_and_global(attention, all_but_last_of(_PERIOD, layers), window)
    every = gemma2.with_post_norms(attentions, Mlp(width=width, activation="gelu_tanh"))
    return gemma.as_gemma(ModelConfig(vocab=262_144, hidden=hidden, max_positions=131_072, layers=every))


_1B = replace(
    _sized(layers=26, hidden=1152, heads=4, kv_heads=1, head_dim=256, width=6912, window=512),
    max_positions=32_768,
)
_4B = _sized(layers=34, hidden=2560, heads=8, kv_heads=4, head_dim=256, width=10_240)
_12B = _sized(layers=48, hidden=3840, heads=16, kv_heads=8, head_dim=256, width=15_360)
_27B = _sized(layers=62, hidden=5376, heads=32, kv_heads=16, head_dim=128, width=21_504)

FAMILY = Family(
    hf=(_HF_TEXT, _HF_MULTIMODAL),
    keras_hub=(_KERAS_HUB,),
    known_sizes={
        r"gemma3_(instruct_)?1b|google/gemma-3-1b-(pt|it)": _1B,
        r"gemma3_(instruct_)?4b(_text)?|google/gemma-3-4b-(pt|it)": _4B,
        r"gemma3_(instruct_)?12b(_text)?|google/gemma-3-12b-(pt|it)": _12B,
        r"gemma3_(instruct_)?27b(_text)?|google/gemma-3-27b-(pt|it)": _27B,
    },
    hf_ids=(
        HfIds("gemma3_{instruct}{size}b", "google/gemma-3-{size}b", "-pt", "-it"),
        HfIds("gemma3_{instruct}{size}m", "google/gemma-3-{size}m", "", "-it"),
    ),
)
