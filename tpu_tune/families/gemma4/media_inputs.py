"""How images, video and sound become the towers' inputs: KerasHub's converters and transformers' processor.

What the other side's file does not say is as in the published models. Pixels always go from 0 to 1,
as the vision tower expects.
"""

from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.preset import serialized
from tpu_tune.families.gemma4 import audio_tower

_IMAGE_TOKENS, _FRAME_TOKENS, _CLIP_TOKENS, _FRAMES = 280, 70, 750, 32
_SAMPLING_RATE, _HOP_LENGTH, _FRAME_LENGTH, _FFT_LENGTH = 16_000, 160, 320, 512
_FILTERS = {
    "min_frequency": 0.0,
    "max_frequency": 8000.0,
    "mel_floor": 1e-3,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}
"""The fields that have the same name on both sides."""

# To KerasHub


def image_fields(encoder: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
    converter = _pixel_converter(encoder, processor.part("image_processor"), _IMAGE_TOKENS)
    return {
        "image_converter": serialized("Gemma4ImageConverter", converter, "layers"),
        "num_vision_tokens_per_image": converter["max_soft_tokens"],
    }


def video_fields(encoder: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
    video = processor.part("video_processor")
    converter = _pixel_converter(encoder, video, _FRAME_TOKENS)
    converter["num_frames"] = video.count("num_frames", _FRAMES)
    return {
        "video_converter": serialized("Gemma4VideoConverter", converter, "layers"),
        "num_frames_per_video": converter["num_frames"],
        "num_vision_tokens_per_frame": converter["max_soft_tokens"],
    }


def audio_fields(encoder: ConfigReader, processor: ConfigReader) -> dict[str, Any]:
    extractor = processor.part("feature_extractor")
    converter = {name: extractor.get(name, usual) for name, usual in _FILTERS.items()} | {
        "num_mels": audio_tower.mel_bins(encoder),
        "sampling_rate": extractor.count("sampling_rate", _SAMPLING_RATE),
        "stride": extractor.count("hop_length", _HOP_LENGTH),
        "frame_length": extractor.count("frame_length", _FRAME_LENGTH),
        "num_fft_bins": extractor.count("fft_length", _FFT_LENGTH),
    }
    return {
        "audio_converter": serialized("Gemma4AudioConverter", converter, "layers"),
        "num_audio_tokens_per_clip": processor.count("audio_seq_length", _CLIP_TOKENS),
    }


def _pixel_converter(encoder: ConfigReader, pixels: ConfigReader, tokens: int) -> dict[str, Any]:
    return _patches(encoder) | {"max_soft_tokens": pixels.count("max_soft_tokens", tokens), "scale": 1 / 255}


# To Hugging Face


def hf_processor(
    vision: ConfigReader | None, audio: ConfigReader | None, preprocessor: ConfigReader
) -> dict[str, Any]:
    """`processor_config.json`. transformers wants all three parts in it, whichever towers the model has."""
    image, video, sound = (
        preprocessor.part(f"{medium}_converter").part("config") for medium in ("image", "video", "audio")
    )
    patches = _patches(vision) if vision else {}
    image_tokens = image.count("max_soft_tokens", _IMAGE_TOKENS)
    return {
        "processor_class": "Gemma4Processor",
        "image_seq_length": image_tokens,
        "audio_seq_length": preprocessor.count("num_audio_tokens_per_clip", _CLIP_TOKENS),
        "image_processor": {
            "image_processor_type": "Gemma4ImageProcessor",
            "max_soft_tokens": image_tokens,
            **patches,
        },
        "video_processor": {
            "video_processor_type": "Gemma4VideoProcessor",
            "max_soft_tokens": video.count("max_soft_tokens", _FRAME_TOKENS),
            "num_frames": video.count("num_frames", _FRAMES),
            **patches,
        },
        "feature_extractor": _feature_extractor(audio, sound),
    }


def _feature_extractor(encoder: ConfigReader | None, converter: ConfigReader) -> dict[str, Any]:
    rate = converter.count("sampling_rate", _SAMPLING_RATE)
    hop, frame = converter.count("stride", _HOP_LENGTH), converter.count("frame_length", _FRAME_LENGTH)
    fft = converter.count("num_fft_bins", _FFT_LENGTH)
    extractor = {name: converter.get(name, usual) for name, usual in _FILTERS.items()} | {
        "feature_extractor_type": "Gemma4AudioFeatureExtractor",
        "sampling_rate": rate,
        # transformers saves the first three, and works them out from the next three when it loads.
        "hop_length": hop,
        "frame_length": frame,
        "fft_length": fft,
        "hop_length_ms": 1000 * hop / rate,
        "frame_length_ms": 1000 * frame / rate,
        "fft_overdrive": fft >= 2 * frame,
    }
    return extractor | ({"feature_size": audio_tower.mel_bins(encoder)} if encoder else {})


def _patches(encoder: ConfigReader) -> dict[str, Any]:
    """Both sides name these alike."""
    return {"patch_size": encoder.count("patch_size"), "pooling_kernel_size": encoder.count("pool_size")}
