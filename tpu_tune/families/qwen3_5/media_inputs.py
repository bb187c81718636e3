"""How images and video become the vision tower's patches: KerasHub's converters and transformers' processors.

Where the other side has no file for them, pixels go from -1 to 1, and the limits are KerasHub's defaults.
"""

import math
from collections.abc import Mapping
from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.preset import serialized

_MIN_PIXELS, _MAX_PIXELS = 65_536, 16_777_216
_RESCALE, _MEAN, _SPREAD = 1 / 255, 0.5, 0.5
_CHANNELS = 3
_INTERPOLATIONS = {0: "nearest", 1: "lanczos3", 2: "bilinear", 3: "bicubic"}
"""By Pillow's number for each."""


def converters(tower: Mapping[str, int], processor: ConfigReader) -> dict[str, Any]:
    """The fields of KerasHub's preprocessor, for a tower of these sizes."""
    return {
        f"{medium}_converter": serialized(
            f"Qwen3_5{medium.title()}Converter",
            _converter(tower, processor.part(f"{medium}_processor")),
            "layers",
        )
        for medium in ("image", "video")
    }


def _converter(tower: Mapping[str, int], pixels: ConfigReader) -> dict[str, Any]:
    rescale = pixels.number("rescale_factor", _RESCALE) if pixels.switch("do_rescale", True) else 1.0
    means, spreads = [0.0] * _CHANNELS, [1.0] * _CHANNELS
    if pixels.switch("do_normalize", True):
        means, spreads = _per_channel(pixels, "image_mean", _MEAN), _factors(pixels, "image_std", _SPREAD)
    if (resample := pixels.get("resample", 3)) not in tuple(_INTERPOLATIONS):
        pixels.refuse("resample", "KerasHub cannot resize images that way. Use --format hf")
    size = pixels.part("size")
    return {
        **{name: tower[name] for name in ("patch_size", "temporal_patch_size", "spatial_merge_size")},
        "min_pixels": pixels.count("min_pixels", size.count("shortest_edge", _MIN_PIXELS)),
        "max_pixels": pixels.count("max_pixels", size.count("longest_edge", _MAX_PIXELS)),
        "scale": [rescale / spread for spread in spreads],
        "offset": [-mean / spread for mean, spread in zip(means, spreads, strict=True)],
        "interpolation": _INTERPOLATIONS[resample],
        "antialias": True,
    }


def hf_processor_files(tower: Mapping[str, int], preprocessor: ConfigReader) -> dict[str, dict[str, Any]]:
    """In the two files that the published models have."""
    image, video = (
        _processor(tower, preprocessor.part(f"{medium}_converter").part("config"))
        for medium in ("image", "video")
    )
    return {
        "preprocessor_config.json": image | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": video | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }


def _processor(tower: Mapping[str, int], converter: ConfigReader) -> dict[str, Any]:
    converter.set_defaults({"scale": _RESCALE / _SPREAD, "offset": -_MEAN / _SPREAD})
    spreads = [_RESCALE / scale for scale in _factors(converter, "scale", 1.0)]
    offsets = _per_channel(converter, "offset", 0.0)
    interpolation = converter.get("interpolation", "bicubic")
    resample = next((number for number, name in _INTERPOLATIONS.items() if name == interpolation), None)
    if resample is None:
        converter.refuse("interpolation", "transformers cannot resize that way. Use --format keras-hub")
    return {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": tower["patch_size"],
        "temporal_patch_size": tower["temporal_patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "size": {
            "shortest_edge": converter.count("min_pixels", _MIN_PIXELS),
            "longest_edge": converter.count("max_pixels", _MAX_PIXELS),
        },
        "image_mean": [-offset * spread for offset, spread in zip(offsets, spreads, strict=True)],
        "image_std": spreads,
        "resample": resample,
    }


def _per_channel(config: ConfigReader, name: str, default: float) -> list[float]:
    given = default if config.get(name) is None else config.get(name)
    values = given if isinstance(given, list) else [given] * _CHANNELS
    if len(values) != _CHANNELS or not all(type(v) in (int, float) and math.isfinite(v) for v in values):
        config.refuse(name, f"it must be a number, or one for each of {_CHANNELS} channels")
    return values


def _factors(config: ConfigReader, name: str, default: float) -> list[float]:
    values = _per_channel(config, name, default)
    if not all(values):
        config.refuse(name, "it must not be 0")
    return values
