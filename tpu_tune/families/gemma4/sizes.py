"""The published sizes of Gemma 4."""

from typing import Any

from tpu_tune.families.common.layers import all_but_last_of
from tpu_tune.families.gemma4.architecture import Gemma4
from tpu_tune.model.config import ModelConfig

_VOCAB = 262_144


def _sized(*, layers: int, period: int = 6, **sizes: Any) -> ModelConfig:
    is_local = tuple(all_but_last_of(period, layers))
    return Gemma4(vocab=_VOCAB, is_local=is_local, logit_cap=30.0, **sizes).model_config()


def _small(*, kv_heads: int, **sizes: Any) -> ModelConfig:
    heads = {"heads": 8, "kv_heads": kv_heads, "global_kv_heads": kv_heads}
    return _sized(
        max_positions=131_072, window=512, per_layer_width=256, per_layer_vocab=_VOCAB, **heads, **sizes
    )


def _large(*, heads: int, **sizes: Any) -> ModelConfig:
    return _sized(
        max_positions=262_144,
        window=1024,
        heads=heads,
        kv_heads=heads // 2,
        global_keys_as_values=True,
        **sizes,
    )


_E2B = _small(
    layers=35, period=5, hidden=1536, kv_heads=1, width=6144, shared_kv_layers=20, doubles_shared_mlp=True
)
_E4B = _small(layers=42, hidden=2560, kv_heads=2, width=10_240, shared_kv_layers=18)
_12B = _large(layers=48, hidden=3840, heads=16, global_kv_heads=1, width=15_360)
_26B = _large(
    layers=30, hidden=2816, heads=16, global_kv_heads=2, width=2112, experts=128, top_k=8, expert_width=704
)
_31B = _large(layers=60, hidden=5376, heads=32, global_kv_heads=4, width=21_504)

KNOWN = {
    r"gemma4_(instruct_)?2b|google/gemma-4-e2b(-it)?": _E2B,
    r"gemma4_(instruct_)?4b|google/gemma-4-e4b(-it)?": _E4B,
    r"google/gemma-4-12b(-it)?": _12B,
    r"gemma4_(instruct_)?26b_a4b|google/gemma-4-26b-a4b(-it)?": _26B,
    r"gemma4_(instruct_)?31b|google/gemma-4-31b(-it)?": _31B,
}
