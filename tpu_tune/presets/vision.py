"""Gemma 3's vision tower, between a preset and Hugging Face's form. It is carried, and never run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tpu_tune.families.config import Config
from tpu_tune.presets.form import serialized

GROUP = "layers/gemma3_vision_encoder/"
TOWER = "vision_tower.vision_model."

_SIZES = {
    "image_size": ("image_size", 224),
    "patch_size": ("patch_size", 16),
    "num_heads": ("num_attention_heads", 12),
    "hidden_dim": ("hidden_size", 768),
    "num_layers": ("num_hidden_layers", 12),
    "intermediate_dim": ("intermediate_size", 3072),
}
_BLOCK = {
    "layer_norm_1": "layer_norm1",
    "layer_norm_2": "layer_norm2",
    "attn/query_proj": "self_attn.q_proj",
    "attn/key_proj": "self_attn.k_proj",
    "attn/value_proj": "self_attn.v_proj",
    "attn/out_proj": "self_attn.out_proj",
    "mlp_dense_1": "mlp.fc1",
    "mlp_dense_2": "mlp.fc2",
}


class Pair(NamedTuple):
    keras: str
    hf: str
    axes: tuple[int, ...] | None = None
    """The transpose that makes Hugging Face's tensor from the preset's."""


def pairs(encoder: Config) -> Iterator[Pair]:
    body, output = (f"{GROUP}layers/gemma3_vision_{part}/" for part in ("encoder_block", "output"))

    def layer(keras: str, hf: str, axes: tuple[int, ...] | None = None) -> Iterator[Pair]:
        yield Pair(f"{body}{keras}/vars/0", f"{TOWER}{hf}.weight", axes)
        yield Pair(f"{body}{keras}/vars/1", f"{TOWER}{hf}.bias")

    yield from layer("vision_embeddings/patch_embedding", "embeddings.patch_embedding", (3, 2, 0, 1))
    yield next(layer("vision_embeddings/position_embedding", "embeddings.position_embedding"))
    for block in range(encoder.count("num_layers")):
        group = "resblocks/gemma3_vision_encoder_layer" + (f"_{block}" if block else "")
        for keras, hf in _BLOCK.items():
            yield from layer(
                f"{group}/{keras}", f"encoder.layers.{block}.{hf}", None if "norm" in hf else (1, 0)
            )
    yield from layer("encoder_layer_norm", "post_layernorm")
    yield Pair(f"{output}vision_soft_embedding_norm/vars/0", "multi_modal_projector.mm_soft_emb_norm.weight")
    yield Pair(f"{output}vision_input_projection/vars/0", "multi_modal_projector.mm_input_projection_weight")


def encoder_of(preset_config: dict[str, Any], model: str) -> Config | None:
    backbone = Config(preset_config["config"], f"config.json of {model}")
    return backbone.part("vision_encoder").part("config") if backbone.get("vision_encoder") else None


def tokens_per_image(encoder: Config) -> int:
    return (encoder.count("image_size") // encoder.count("patch_size") // encoder.count("pool_size")) ** 2


def hf_fields(encoder: Config) -> dict[str, Any]:
    tower: dict[str, Any] = {hf: encoder.count(keras) for keras, (hf, _) in _SIZES.items()}
    tower |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    return {
        "vision_config": tower | {"layer_norm_eps": encoder.number("layer_norm_epsilon", 1e-6)},
        "mm_tokens_per_image": tokens_per_image(encoder),
    }


def preset_fields(hf_config: dict[str, Any], hidden: int, model: str) -> dict[str, Any]:
    config = Config(hf_config, f"config.json of {model}")
    tower = config.part("vision_config")
    if tower.activation("hidden_act", "gelu_pytorch_tanh") != "gelu_tanh":
        tower.refuse("hidden_act", "KerasHub's vision encoder has a tanh GELU. Use --format hf")
    encoder: dict[str, Any] = {keras: tower.count(*hf) for keras, hf in _SIZES.items()}
    side = int(config.count("mm_tokens_per_image", 256) ** 0.5)
    encoder |= {
        "pool_size": encoder["image_size"] // encoder["patch_size"] // side,
        "output_dim": hidden,
        "layer_norm_epsilon": tower.number("layer_norm_eps", 1e-6),
    }
    return {"image_size": encoder["image_size"], "vision_encoder": serialized("Gemma3VisionEncoder", encoder)}


def image_converter(encoder: Config) -> dict[str, Any]:
    """Gemma 3 takes pixels from -1 to 1."""
    config = {"image_size": [encoder.count("image_size")] * 2, "scale": 1 / 127.5, "offset": -1.0}
    return serialized("Gemma3ImageConverter", config, "layers")


def image_processor(encoder: Config) -> dict[str, Any]:
    return {
        "image_processor_type": "Gemma3ImageProcessor",
        "processor_class": "Gemma3Processor",
        "size": dict.fromkeys(("height", "width"), encoder.count("image_size")),
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_seq_length": tokens_per_image(encoder),
    }
