"""KerasHub's Gemma backbones. One serves Gemma 1 and 2, and the other Gemma 3."""

from typing import Any

from tpu_tune.families import gemma, gemma2
from tpu_tune.families.config import Config, linear_rope
from tpu_tune.model.config import ModelConfig, Rope
from tpu_tune.presets.form import Form, sizes, sizes_config

_LAYERS = {
    **{name: name for name in ("pre_attention_norm", "post_attention_norm", "pre_ffw_norm", "post_ffw_norm")},
    **{name: name for name in ("attention/query_norm", "attention/key_norm", "ffw_linear")},
    **{f"attention/{name}": f"attention/{name}_dense" for name in ("query", "key", "value")},
    "attention/attention_output": "attention/output_dense",
    "ffw_gating": "gating_ffw",
    "ffw_gating_2": "gating_ffw_2",
}


def _fields(config: Config, period: int, window: int, max_positions: int) -> dict[str, Any]:
    fields = sizes(config, max_positions)
    if fields["norm_epsilon"] != 1e-6:
        config.refuse(
            "layer_norm_epsilon", "KerasHub uses it in the last norm alone, and 1e-06 in the others"
        )
    by_head = config.switch("query_head_dim_normalize", True)
    window = config.count("sliding_window_size", window)
    return {
        **fields,
        **gemma.form(fields["hidden"]),
        "post_norms": tuple(
            name for name in ("attention", "ffw") if config.switch(f"use_post_{name}_norm", False)
        ),
        "attention_scale": None if by_head else (fields["hidden"] // fields["heads"]) ** -0.5,
        "attention_cap": config.optional_number("attention_logit_soft_cap"),
        "logit_cap": config.optional_number("final_logit_soft_cap"),
        "window": window if config.switch("use_sliding_window_attention", False) else None,
        "local": gemma2.local_blocks(fields["layers"], period),
    }


def _config(model_config: ModelConfig) -> dict[str, Any]:
    return sizes_config(model_config) | {
        "head_dim": model_config.head_dim,
        "layer_norm_epsilon": 1e-6,
        "query_head_dim_normalize": model_config.attention_scale is None,
        **{f"use_post_{name}_norm": name in model_config.post_norms for name in ("attention", "ffw")},
        "attention_logit_soft_cap": model_config.attention_cap,
        "final_logit_soft_cap": model_config.logit_cap,
        "use_sliding_window_attention": bool(model_config.window),
        "sliding_window_size": model_config.window or model_config.max_positions,
    }


def _read_gemma(config: Config) -> ModelConfig:
    fields = _fields(config, period=2, window=4096, max_positions=8192)
    return ModelConfig(**fields | {"ffw": fields["ffw"] // 2})  # It counts the gate's width as well.


def _read_gemma3(config: Config) -> ModelConfig:
    config.allow("image_size|vision_encoder")
    stretch = config.number("global_rope_scaling_factor", 1.0)
    return ModelConfig(
        **_fields(config, period=6, window=1024, max_positions=32_768 if stretch == 1 else 131_072),
        query_key_norm=config.switch("use_query_key_norm", True),
        rope=linear_rope(1e6, stretch),
        local_rope=linear_rope(10_000.0, config.number("local_rope_scaling_factor", 1.0)),
    )


def _write_gemma3(model_config: ModelConfig) -> dict[str, Any]:
    def factor(rope: Rope | None) -> float:
        return rope.scaling.factor if rope and rope.scaling else 1.0

    return _config(model_config) | {
        "use_query_key_norm": model_config.query_key_norm,
        "global_rope_scaling_factor": factor(model_config.rope),
        "local_rope_scaling_factor": factor(model_config.local_rope or model_config.rope),
        "image_size": None,
        "vision_encoder": None,
    }


def _caveat(model_config: ModelConfig) -> str | None:
    return (
        "ignores query_head_dim_normalize, which this model turns off"
        if model_config.attention_scale
        else None
    )


_SHARED: dict[str, Any] = {
    "final_norm": "rms_normalization",
    "layers": _LAYERS,
    "heads_first": True,
    "caveat": _caveat,
}
GEMMA = Form(
    model_types=("gemma", "gemma2"),
    read_spec=_read_gemma,
    write_config=lambda model_config: _config(model_config) | {"intermediate_dim": 2 * model_config.ffw},
    block="gemma_decoder_block",
    tokenizers=("GemmaTokenizer",),
    **_SHARED,
)
GEMMA3 = Form(
    model_types=("gemma3_text", "gemma3"),
    read_spec=_read_gemma3,
    write_config=_write_gemma3,
    block="gemma3_decoder_block",
    tokenizers=("Gemma3Tokenizer",),
    **_SHARED,
)
