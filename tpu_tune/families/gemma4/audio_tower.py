"""Gemma 4's audio tower, a Conformer: its config and its tensors, in a preset and in Hugging Face's form.

Each library can build towers that the other cannot, or computes otherwise. Those are refused.
"""

from collections.abc import Iterator
from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.towers import TRANSPOSED, TensorPair, numbered
from tpu_tune.families.gemma4.clipped_linear import clipped_linear

# For each of KerasHub's fields, Hugging Face's name and the default of both.
_COUNTS = {
    "hidden_size": ("hidden_size", 1024),
    "num_layers": ("num_hidden_layers", 12),
    "num_heads": ("num_attention_heads", 8),
    "chunk_size": ("attention_chunk_size", 12),
    "context_left": ("attention_context_left", 13),
    "conv_kernel_size": ("conv_kernel_size", 5),
    "output_proj_dims": ("output_proj_dims", 1536),
}
_NUMBERS = {
    "logit_cap": ("attention_logit_cap", 50.0),
    "residual_weight": ("residual_weight", 0.5),
    "gradient_clipping": ("gradient_clipping", 1e10),
}
_MASKED_LOGIT = -1e9
# The only values with which the two libraries compute the same.
_FIXED_IN_HF = {
    "hidden_act": "silu",
    "use_clipped_linears": True,
    "rms_norm_eps": 1e-6,
    "attention_context_right": 0,
}
_FIXED_IN_PRESET = {
    "reduction_factor": 1,
    "sscp_kernel_sizes": [[3, 3], [3, 3]],
    "sscp_stride_sizes": [[2, 2], [2, 2]],
    "norm_eps": 1e-6,
    "sscp_norm_eps": 1e-6,
    "context_right": 0,
}
_NORMS = {
    "ffw_start/pre_norm": "feed_forward1.pre_layer_norm",
    "ffw_start/post_norm": "feed_forward1.post_layer_norm",
    "attention/pre_attn_norm": "norm_pre_attn",
    "attention/post_norm": "norm_post_attn",
    "lconv/pre_norm": "lconv1d.pre_layer_norm",
    "lconv/conv_norm": "lconv1d.conv_norm",
    "ffw_end/pre_norm": "feed_forward2.pre_layer_norm",
    "ffw_end/post_norm": "feed_forward2.post_layer_norm",
    "norm": "norm_out",
}
_LINEARS = {
    "ffw_start/ffw_1": "feed_forward1.ffw_layer_1",
    "ffw_start/ffw_2": "feed_forward1.ffw_layer_2",
    "attention/attn/q_proj": "self_attn.q_proj",
    "attention/attn/k_proj": "self_attn.k_proj",
    "attention/attn/v_proj": "self_attn.v_proj",
    "attention/out_proj": "self_attn.post",
    "lconv/linear_start": "lconv1d.linear_start",
    "lconv/linear_end": "lconv1d.linear_end",
    "ffw_end/ffw_1": "feed_forward2.ffw_layer_1",
    "ffw_end/ffw_2": "feed_forward2.ffw_layer_2",
}
_ENCODER = "layers/gemma4_audio_encoder"
_TOWER = "model.audio_tower"


def encoder_config(tower: ConfigReader, hidden: int) -> dict[str, Any]:
    """That of a `Gemma4AudioEncoder`, from Hugging Face's `audio_config`."""
    encoder: dict[str, Any] = {keras: tower.count(hf, default) for keras, (hf, default) in _COUNTS.items()}
    encoder |= {keras: tower.number(hf, default) for keras, (hf, default) in _NUMBERS.items()}
    fix = "Use --format hf"
    _require(tower, _FIXED_IN_HF, fix)
    _require_chunk(tower, "attention_chunk_size", encoder["context_left"], fix)
    channels = _channels(tower, "subsampling_conv_channels")
    return encoder | {
        "input_feat_size": channels[0],
        "sscp_conv_channels": channels,
        "invalid_logit_value": tower.get("attention_invalid_logits_value", _MASKED_LOGIT),
        "output_dim": hidden,
    }


def hf_config(encoder: ConfigReader) -> dict[str, Any]:
    """Hugging Face's `audio_config`, from the config of a `Gemma4AudioEncoder`."""
    tower: dict[str, Any] = {hf: encoder.count(keras, default) for keras, (hf, default) in _COUNTS.items()}
    tower |= {hf: encoder.number(keras, default) for keras, (hf, default) in _NUMBERS.items()}
    fix = "Use --format keras-hub"
    channels = _channels(encoder, "sscp_conv_channels")
    if mel_bins(encoder) != channels[0]:
        encoder.refuse("input_feat_size", f"transformers takes it from the first of the channels. {fix}")
    if not _has_output_projection(encoder):
        encoder.refuse("output_proj_dims", f"transformers' audio tower always has that projection. {fix}")
    _require(encoder, _FIXED_IN_PRESET, fix)
    _require_chunk(encoder, "chunk_size", tower["attention_context_left"], fix)
    tower |= {
        "model_type": "gemma4_audio",
        "subsampling_conv_channels": channels,
        "attention_invalid_logits_value": encoder.get("invalid_logit_value", _MASKED_LOGIT),
    }
    return tower | _FIXED_IN_HF


def mel_bins(encoder: ConfigReader) -> int:
    return encoder.count("input_feat_size", 128)


def tensor_pairs(encoder: ConfigReader) -> Iterator[TensorPair]:
    group = f"{_ENCODER}/layers/gemma4_audio_sub_sample_conv_projection"
    module = f"{_TOWER}.subsample_conv_projection"
    for number in range(2):
        conv, hf_conv = f"{group}/conv_{number}", f"{module}.layer{number}"
        yield TensorPair(f"{conv}/conv/vars/0", f"{hf_conv}.conv.weight", (3, 2, 0, 1))
        yield TensorPair(f"{conv}/norm/vars/0", f"{hf_conv}.norm.weight")
    yield TensorPair(f"{group}/input_proj/vars/0", f"{module}.input_proj_linear.weight", TRANSPOSED)
    for number in range(encoder.count("num_layers")):
        layer = numbered(f"{_ENCODER}/conformer_blocks/gemma4_audio_conformer_block", number)
        yield from _layer_pairs(layer, f"{_TOWER}.layers.{number}")
    if _has_output_projection(encoder):
        yield TensorPair(f"{_ENCODER}/layers/dense/vars/0", f"{_TOWER}.output_proj.weight", TRANSPOSED)
        yield TensorPair(f"{_ENCODER}/layers/dense/vars/1", f"{_TOWER}.output_proj.bias")
    yield TensorPair(
        f"{_ENCODER}/audio_output_projection/vars/0",
        "model.embed_audio.embedding_projection.weight",
        TRANSPOSED,
    )


def _layer_pairs(layer: str, hf_layer: str) -> Iterator[TensorPair]:
    for group, module in _NORMS.items():
        yield TensorPair(f"{layer}/{group}/vars/0", f"{hf_layer}.{module}.weight")
    for group, module in _LINEARS.items():
        yield from clipped_linear(f"{layer}/{group}", f"{hf_layer}.{module}")
    attention, hf_attention = f"{layer}/attention/attn", f"{hf_layer}.self_attn"
    yield TensorPair(f"{attention}/vars/0", f"{hf_attention}.per_dim_scale")
    yield TensorPair(f"{attention}/rpe/vars/0", f"{hf_attention}.relative_k_proj.weight", TRANSPOSED)
    yield TensorPair(
        f"{layer}/lconv/depthwise_conv/vars/0", f"{hf_layer}.lconv1d.depthwise_conv1d.weight", (1, 2, 0)
    )


def _has_output_projection(encoder: ConfigReader) -> bool:
    return encoder.optional_count("output_proj_dims", _COUNTS["output_proj_dims"][1]) is not None


def _channels(config: ConfigReader, name: str) -> list[int]:
    channels = config.get(name, [128, 32])
    if not isinstance(channels, list) or [type(count) for count in channels] != [int, int]:
        config.refuse(name, "it must be two whole numbers")
    return channels


def _require(config: ConfigReader, values: dict[str, Any], fix: str) -> None:
    for name, value in values.items():
        if config.get(name, value) != value:
            config.refuse(name, f"KerasHub's and transformers' audio towers agree only with {value}. {fix}")


def _require_chunk(config: ConfigReader, name: str, context_left: int, fix: str) -> None:
    """transformers counts relative positions from half of a chunk's context, and KerasHub from its start."""
    if config.count(name, _COUNTS["chunk_size"][1]) not in (context_left - 1, context_left):
        config.refuse(
            name,
            f"with a left context of {context_left}, KerasHub's and transformers' audio towers agree only "
            f"on chunks of {context_left - 1} or {context_left}. {fix}",
        )
