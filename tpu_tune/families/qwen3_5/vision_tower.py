"""Qwen3.5's vision tower: its config and its tensors, in a preset and in Hugging Face's form."""

from collections.abc import Iterator
from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.towers import TRANSPOSED, TensorPair, numbered

_SIZES = {
    "depth": 27,
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
"""Both sides name these alike. The values are transformers' defaults."""
_THETA = 10_000.0
_ENCODER, _TOWER = "layers/qwen3_5_vision_encoder", "model.visual"
_LINEARS = {
    "attn/qkv": "attn.qkv",
    "attn/proj": "attn.proj",
    "mlp/fc1": "mlp.linear_fc1",
    "mlp/fc2": "mlp.linear_fc2",
}


def sizes(config: ConfigReader) -> dict[str, int]:
    """From Hugging Face's `vision_config` or the config of a `Qwen3_5VisionEncoder`, for the other."""
    return {name: config.count(name, default) for name, default in _SIZES.items()}


def encoder(tower: ConfigReader) -> dict[str, Any]:
    """A `Qwen3_5VisionEncoder` as Keras writes it, from Hugging Face's `vision_config`."""
    if tower.activation("hidden_act", "gelu_pytorch_tanh") != "gelu_tanh":
        tower.refuse("hidden_act", "KerasHub's vision encoder has a tanh GELU. Use --format hf")
    for holder in (tower.part("rope_parameters"), tower):
        if holder.number("rope_theta", _THETA) != _THETA:
            holder.refuse("rope_theta", f"KerasHub's vision encoder has {_THETA:.0f}. Use --format hf")
    return {
        "module": "keras_hub.src.models.qwen3_5.qwen3_5_vision_encoder",  # The class has no public name.
        "class_name": "Qwen3_5VisionEncoder",
        "config": sizes(tower),
        "registered_name": "Qwen3_5VisionEncoder",
    }


def tensor_pairs(config: ConfigReader) -> Iterator[TensorPair]:
    yield TensorPair(f"{_ENCODER}/layers/embedding/vars/0", f"{_TOWER}.pos_embed.weight")
    # Keras's kernel is (frames, height, width, channels, hidden), and torch's starts with hidden, channels.
    patches = f"{_ENCODER}/layers/qwen3_5_vision_patch_embed/proj"
    yield from _with_bias(patches, f"{_TOWER}.patch_embed.proj", (4, 3, 0, 1, 2))
    for number in range(config.count("depth")):
        block = numbered(f"{_ENCODER}/blocks/qwen3_5_vision_block", number)
        for norm in ("norm1", "norm2"):
            yield from _with_bias(f"{block}/{norm}", f"{_TOWER}.blocks.{number}.{norm}")
        for group, module in _LINEARS.items():
            yield from _with_bias(f"{block}/{group}", f"{_TOWER}.blocks.{number}.{module}", TRANSPOSED)
    merger = f"{_ENCODER}/layers/qwen3_5_vision_patch_merger"
    yield from _with_bias(f"{merger}/norm", f"{_TOWER}.merger.norm")
    for linear in ("fc1", "fc2"):
        yield from _with_bias(f"{merger}/{linear}", f"{_TOWER}.merger.linear_{linear}", TRANSPOSED)


def _with_bias(group: str, module: str, axes: tuple[int, ...] | None = None) -> Iterator[TensorPair]:
    yield TensorPair(f"{group}/vars/0", f"{module}.weight", axes)
    yield TensorPair(f"{group}/vars/1", f"{module}.bias")
