"""Gemma 4's vision tower: its config and its tensors, in a preset and in Hugging Face's form."""

from collections.abc import Iterator
from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.towers import TRANSPOSED, JoinedHeads, TensorPair, numbered
from tpu_tune.families.gemma4.clipped_linear import clipped_linear

# For each of KerasHub's sizes, Hugging Face's name and its default.
_SIZES = {
    "hidden_dim": ("hidden_size", 768),
    "intermediate_dim": ("intermediate_size", 3072),
    "num_layers": ("num_hidden_layers", 16),
    "num_heads": ("num_attention_heads", 12),
    "num_key_value_heads": ("num_key_value_heads", 12),
    "head_dim": ("head_dim", 64),
    "patch_size": ("patch_size", 16),
    "pool_size": ("pooling_kernel_size", 3),
    "position_embedding_size": ("position_embedding_size", 10_240),
}
_IMAGE_SIZE = 896
"""KerasHub asks for one, although images keep their own proportions. This is that of Keras's presets."""
_THETA = 100.0
_NORMS = {
    "pre_attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "attention/query_norm": "self_attn.q_norm",
    "attention/key_norm": "self_attn.k_norm",
}
_MLP = {"gating_ffw": "mlp.gate_proj", "gating_ffw_2": "mlp.up_proj", "ffw_linear": "mlp.down_proj"}
_BLOCK = "layers/gemma4_vision_encoder/layers/gemma4_vision_encoder_block"
_OUTPUT = "layers/gemma4_vision_encoder/layers/gemma4_vision_output"
_TOWER = "model.vision_tower"


def encoder_config(tower: ConfigReader, hidden: int) -> dict[str, Any]:
    """That of a `Gemma4VisionEncoder`, from Hugging Face's `vision_config`."""
    encoder: dict[str, Any] = {keras: tower.count(hf, default) for keras, (hf, default) in _SIZES.items()}
    if tower.activation("hidden_activation", "gelu_pytorch_tanh") != "gelu_tanh":
        tower.refuse("hidden_activation", "KerasHub's vision encoder has a tanh GELU. Use --format hf")
    if encoder["num_heads"] * encoder["head_dim"] != encoder["hidden_dim"]:
        tower.refuse("head_dim", "KerasHub's vision heads must add up to hidden_size. Use --format hf")
    return encoder | {
        "image_size": _IMAGE_SIZE,
        "output_dim": hidden,
        "rope_max_wavelength": tower.part("rope_parameters").number("rope_theta", _THETA),
        "layer_norm_epsilon": tower.number("rms_norm_eps", 1e-6),
        "use_clipped_linears": tower.switch("use_clipped_linears", False),
        "standardize": tower.switch("standardize", False),
    }


def hf_config(encoder: ConfigReader) -> dict[str, Any]:
    """Hugging Face's `vision_config`, from the config of a `Gemma4VisionEncoder`."""
    return {hf: encoder.count(keras) for keras, (hf, _) in _SIZES.items()} | {
        "model_type": "gemma4_vision",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": encoder.number("rope_max_wavelength", _THETA),
        },
        "rms_norm_eps": encoder.number("layer_norm_epsilon", 1e-6),
        "use_clipped_linears": encoder.switch("use_clipped_linears", True),
        "standardize": encoder.switch("standardize", False),
    }


def tensor_pairs(encoder: ConfigReader) -> Iterator[TensorPair]:
    group, module = f"{_BLOCK}/patch_embedder", f"{_TOWER}.patch_embedder"
    yield TensorPair(f"{group}/input_proj/vars/0", f"{module}.input_proj.weight", TRANSPOSED)
    yield TensorPair(f"{group}/vars/0", f"{module}.position_embedding_table")
    for number in range(encoder.count("num_layers")):
        layer = numbered(f"{_BLOCK}/encoder_blocks/gemma4_vision_decoder_block", number)
        yield from _layer_pairs(encoder, layer, f"{_TOWER}.encoder.layers.{number}")
    if encoder.switch("standardize", False):
        yield TensorPair(f"{_OUTPUT}/vars/0", f"{_TOWER}.std_bias")
        yield TensorPair(f"{_OUTPUT}/vars/1", f"{_TOWER}.std_scale")
    yield TensorPair(
        f"{_OUTPUT}/vision_input_projection/vars/0",
        "model.embed_vision.embedding_projection.weight",
        TRANSPOSED,
    )


def _layer_pairs(encoder: ConfigReader, layer: str, hf_layer: str) -> Iterator[TensorPair]:
    for group, module in _NORMS.items():
        yield TensorPair(f"{layer}/{group}/vars/0", f"{hf_layer}.{module}.weight")
    heads, kv_heads = encoder.count("num_heads"), encoder.count("num_key_value_heads")
    # A preset's kernels are (heads, hidden, head_dim), and the output's is (heads, head_dim, hidden).
    linears = [
        ("attention/query_dense", "self_attn.q_proj", (0, 2, 1), JoinedHeads(0, heads)),
        ("attention/key_dense", "self_attn.k_proj", (0, 2, 1), JoinedHeads(0, kv_heads)),
        ("attention/value_dense", "self_attn.v_proj", (0, 2, 1), JoinedHeads(0, kv_heads)),
        ("attention/output_dense", "self_attn.o_proj", (2, 0, 1), JoinedHeads(1, heads)),
    ]
    has_bounds = encoder.switch("use_clipped_linears", True)
    for group, module, axes, joined in linears:
        yield from clipped_linear(
            f"{layer}/{group}", f"{hf_layer}.{module}", axes, joined, has_bounds=has_bounds
        )
    for group, module in _MLP.items():
        yield from clipped_linear(f"{layer}/{group}", f"{hf_layer}.{module}", has_bounds=has_bounds)
