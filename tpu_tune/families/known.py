"""The sizes of common gated models, so that `plan` answers without credentials or a network."""

import dataclasses
import re
from typing import Any

from tpu_tune.families import gemma, gemma2, gpt_bigcode
from tpu_tune.model.config import ModelConfig
from tpu_tune.moe.experts import Experts


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int, head_dim: int, ffw: int) -> dict[str, Any]:
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "ffw": ffw,
    }


def _gemma(*sizes: int) -> ModelConfig:
    return ModelConfig(**_sizes(*sizes), **gemma.form(sizes[1]), vocab=256_000, max_positions=8192)


def _gemma2(*sizes: int) -> ModelConfig:
    return dataclasses.replace(
        _gemma(*sizes),
        post_norms=("attention", "ffw"),
        window=4096,
        local=gemma2.local_blocks(sizes[0], period=2),
        attention_cap=50.0,
        logit_cap=30.0,
    )


def _gemma3(*sizes: int, window: int = 1024, max_positions: int = 131_072) -> ModelConfig:
    return dataclasses.replace(
        _gemma(*sizes),
        vocab=262_144,
        max_positions=max_positions,
        post_norms=("attention", "ffw"),
        query_key_norm=True,
        window=window,
        local=gemma2.local_blocks(sizes[0], period=6),
    )


def _llama(
    *sizes: int, vocab: int = 128_256, max_positions: int = 131_072, tied: bool = False
) -> ModelConfig:
    return ModelConfig(**_sizes(*sizes), vocab=vocab, max_positions=max_positions, tied_head=tied)


# A KerasHub preset's name or a Hub id, for base and instruction-tuned models alike. The specs hold what
# a step's cost depends on, and not the rotary or norm constants.
_KNOWN = {
    r"gemma_(1\.1_)?(instruct_)?2b_en|google/gemma-(1\.1-)?2b(-it)?": _gemma(18, 2048, 8, 1, 256, 16_384),
    r"gemma_(1\.1_)?(instruct_)?7b_en|google/gemma-(1\.1-)?7b(-it)?": _gemma(28, 3072, 16, 16, 256, 24_576),
    r"gemma2_(instruct_)?2b_en|google/gemma-2-2b(-it)?": _gemma2(26, 2304, 8, 4, 256, 9216),
    r"gemma2_(instruct_)?9b_en|google/gemma-2-9b(-it)?": _gemma2(42, 3584, 16, 8, 256, 14_336),
    r"gemma2_(instruct_)?27b_en|google/gemma-2-27b(-it)?": _gemma2(46, 4608, 32, 16, 128, 36_864),
    r"gemma3_(instruct_)?1b|google/gemma-3-1b-(pt|it)": _gemma3(
        26, 1152, 4, 1, 256, 6912, window=512, max_positions=32_768
    ),
    r"gemma3_(instruct_)?4b(_text)?|google/gemma-3-4b-(pt|it)": _gemma3(34, 2560, 8, 4, 256, 10_240),
    r"gemma3_(instruct_)?12b(_text)?|google/gemma-3-12b-(pt|it)": _gemma3(48, 3840, 16, 8, 256, 15_360),
    r"gemma3_(instruct_)?27b(_text)?|google/gemma-3-27b-(pt|it)": _gemma3(62, 5376, 32, 16, 128, 21_504),
    r"llama3\.1_(instruct_)?8b|meta-llama/(meta-)?llama-3\.1-8b(-instruct)?": _llama(
        32, 4096, 32, 8, 128, 14_336
    ),
    r"llama3\.1_(instruct_)?70b|meta-llama/(meta-)?llama-3\.[13]-70b(-instruct)?": _llama(
        80, 8192, 64, 8, 128, 28_672
    ),
    r"llama3\.2_(instruct_)?1b|meta-llama/llama-3\.2-1b(-instruct)?": _llama(
        16, 2048, 32, 8, 64, 8192, tied=True
    ),
    r"llama3\.2_(instruct_)?3b|meta-llama/llama-3\.2-3b(-instruct)?": _llama(
        28, 3072, 24, 8, 128, 8192, tied=True
    ),
    r"mistral_0\.3_(instruct_)?7b_en|mistralai/mistral-7b-(instruct-)?v0\.3": _llama(
        32, 4096, 32, 8, 128, 14_336, vocab=32_768, max_positions=32_768
    ),
    r"mixtral_8_(instruct_)?7b_en|mistralai/mixtral-8x7b-(instruct-)?v0\.1": dataclasses.replace(
        _llama(32, 4096, 32, 8, 128, 14_336, vocab=32_000, max_positions=32_768),
        experts=Experts(8, 2, balance_weight=0.02),
    ),
    r"ibm-granite/granite-34b-code-(base|instruct)(-8k)?": ModelConfig(
        **_sizes(88, 6144, 48, 1, 128, 24_576),
        **gpt_bigcode.FORM,
        activation="gelu_tanh",
        vocab=49_152,
        max_positions=8192,
    ),
    r"qwen3_moe_30b_a3b_en|qwen/qwen3-30b-a3b(-base)?": dataclasses.replace(
        _llama(48, 2048, 32, 4, 128, 768, vocab=151_936, max_positions=40_960),
        query_key_norm=True,
        experts=Experts(128, 8, balance_weight=0.001),
    ),
}


def known_config(name: str) -> ModelConfig | None:
    return next(
        (model_config for pattern, model_config in _KNOWN.items() if re.fullmatch(pattern, name, re.I)), None
    )
