"""Gemma 4's towers together, with the tokens that stand for their inputs in a text."""

from collections.abc import Iterator
from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.preset import serialized
from tpu_tune.families.common.tokenizer_class import MediaTokens
from tpu_tune.families.common.towers import TensorPair, TokenId, Towers
from tpu_tune.families.gemma4 import audio_tower, media_inputs, vision_tower

_IMAGE = MediaTokens(
    "has_vision_tokens", {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
)
_AUDIO = MediaTokens(
    "has_audio_tokens", {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
)
_VIDEO = MediaTokens("has_video_tokens", {"video_token": "<|video|>"})
MEDIA_TOKENS = (_IMAGE, _AUDIO, _VIDEO)


class Gemma4Towers(Towers):
    """The smaller models have both towers, and the larger ones only that for vision."""

    MODEL_TYPE = "gemma4"

    def __init__(self, backbone: ConfigReader, name: str) -> None:
        super().__init__(backbone, name)
        self._vision, self._audio = (
            backbone.part(field).part("config") if backbone.get(field) else None
            for field in ("vision_encoder", "audio_encoder")
        )

    @classmethod
    def backbone_fields(cls, hf_config: ConfigReader, hidden: int) -> dict[str, Any]:
        has_vision, has_audio = (hf_config.get(f"{kind}_config") is not None for kind in ("vision", "audio"))
        if (has_vision or has_audio) and hf_config.get("model_type") != cls.MODEL_TYPE:
            hf_config.refuse(
                "model_type",
                "KerasHub cannot hold its vision and audio weights, and a preset would lose them. "
                "Use --format hf",
            )
        fields: dict[str, Any] = {}
        if has_vision:
            encoder = vision_tower.encoder_config(hf_config.part("vision_config"), hidden)
            attends_ahead = hf_config.part("text_config").get("use_bidirectional_attention") == "vision"
            fields |= {
                "vision_encoder": serialized("Gemma4VisionEncoder", encoder),
                "image_size": encoder["image_size"],
                "use_vision_bidirectional_attention": attends_ahead,
            }
        if has_audio:
            encoder = audio_tower.encoder_config(hf_config.part("audio_config"), hidden)
            fields["audio_encoder"] = serialized("Gemma4AudioEncoder", encoder)
        return fields

    def in_hf_config(self, config: dict[str, Any], token_id: TokenId) -> dict[str, Any]:
        attends_ahead = self._backbone.switch("use_vision_bidirectional_attention", False)
        text = config["text_config"] | {"use_bidirectional_attention": "vision" if attends_ahead else None}
        config = config | {
            "text_config": text,
            "vision_config": vision_tower.hf_config(self._vision) if self._vision else None,
            "audio_config": audio_tower.hf_config(self._audio) if self._audio else None,
        }
        for media in MEDIA_TOKENS:
            for name, token in media.tokens.items():
                if (found := token_id(token)) is not None:
                    config["eoa_token_index" if name == "eoa_token" else f"{name}_id"] = found
        return config

    def tensor_pairs(self) -> Iterator[TensorPair]:
        if self._vision:
            yield from vision_tower.tensor_pairs(self._vision)
        if self._audio:
            yield from audio_tower.tensor_pairs(self._audio)

    def hf_processor_files(self, preprocessor: ConfigReader) -> dict[str, dict[str, Any]]:
        return {"processor_config.json": media_inputs.hf_processor(self._vision, self._audio, preprocessor)}

    def preprocessor_fields(self, tokenizer: ConfigReader, hf_processor: ConfigReader) -> dict[str, Any]:
        # With any other size than 0, the preprocessor gives the model empty audio inputs.
        mel_bins = audio_tower.mel_bins(self._audio) if self._audio else 0
        fields: dict[str, Any] = {"audio_input_feat_size": mel_bins}
        if self._vision and tokenizer.get(_IMAGE.switch):
            fields |= media_inputs.image_fields(self._vision, hf_processor)
            if tokenizer.get(_VIDEO.switch):
                fields |= media_inputs.video_fields(self._vision, hf_processor)
        if self._audio and tokenizer.get(_AUDIO.switch):
            fields |= media_inputs.audio_fields(self._audio, hf_processor)
        return fields

    def _plain_name(self, name: str) -> str:
        return name.removeprefix("model.")
