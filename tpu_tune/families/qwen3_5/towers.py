"""Qwen3.5's vision tower, with the tokens and the rotary positions of its inputs in a text."""

from collections.abc import Iterator
from typing import Any

from tpu_tune.families.common import hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.tokenizer_class import MediaTokens
from tpu_tune.families.common.towers import TensorPair, TokenId, Towers
from tpu_tune.families.qwen3_5 import media_inputs, vision_tower

MEDIA_TOKENS = MediaTokens(
    "has_vision_tokens",
    {
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
    },
)
_SECTIONS = "mrope_section"
"""How many of the rotary frequencies follow a patch's frame, its row and its column."""


class Qwen35Towers(Towers):
    MODEL_TYPE = "qwen3_5"
    CAVEAT = (
        "gives Qwen3.5's vision encoder the patches of images and video in another order than it was trained "
        "on, and their rotary positions only in generate. Text is not affected; for images, use --format hf"
    )

    def __init__(self, backbone: ConfigReader, name: str) -> None:
        super().__init__(backbone, name)
        self._encoder = backbone.part("vision_encoder").part("config")

    @classmethod
    def backbone_fields(cls, hf_config: ConfigReader, hidden: int) -> dict[str, Any]:
        if hf_config.get("vision_config") is None:
            return {}
        return {
            "vision_encoder": vision_tower.encoder(hf_config.part("vision_config")),
            _SECTIONS: hf_rope.parameters(hf_config.part("text_config")).get(_SECTIONS, [11, 11, 10]),
        }

    def in_hf_config(self, config: dict[str, Any], token_id: TokenId) -> dict[str, Any]:
        if not (sections := self._backbone.get(_SECTIONS)):
            self._backbone.refuse(
                _SECTIONS,
                "transformers always rotates an image's tokens by their rows and columns. Give the backbone "
                "its sections, or use --format keras-hub",
            )
        text = config["text_config"]
        rope = text["rope_parameters"] | {_SECTIONS: sections, "mrope_interleaved": True}
        ids = {f"{name}_id": token_id(token) for name, token in MEDIA_TOKENS.tokens.items()}
        return config | {
            "text_config": text | {"rope_parameters": rope},
            "vision_config": vision_tower.sizes(self._encoder),
            **{name: found for name, found in ids.items() if found is not None},
        }

    def tensor_pairs(self) -> Iterator[TensorPair]:
        return vision_tower.tensor_pairs(self._encoder)

    def hf_processor_files(self, preprocessor: ConfigReader) -> dict[str, dict[str, Any]]:
        return media_inputs.hf_processor_files(vision_tower.sizes(self._encoder), preprocessor)

    def preprocessor_fields(self, tokenizer: ConfigReader, hf_processor: ConfigReader) -> dict[str, Any]:
        if not tokenizer.get(MEDIA_TOKENS.switch):
            return {}
        return media_inputs.converters(vision_tower.sizes(self._encoder), hf_processor)


class Qwen35MoeTowers(Qwen35Towers):
    MODEL_TYPE = "qwen3_5_moe"
