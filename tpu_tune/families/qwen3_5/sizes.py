"""The published sizes of Qwen3.5, which its later releases keep."""

from tpu_tune.families.common.layers import all_but_last_of
from tpu_tune.families.qwen3_5 import architecture
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.gated_delta_net import GatedDeltaNet
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import Moe
from tpu_tune.model.layers.rope import Rope
from tpu_tune.moe.experts import Experts


def _sized(
    *,
    layers: int,
    hidden: int,
    heads: int,
    kv_heads: int,
    value_heads: int,
    mlp: Mlp | Moe,
    tied_head: bool = False,
) -> ModelConfig:
    every = architecture.layers(
        all_but_last_of(architecture.PERIOD, layers),
        GatedDeltaNet(heads=value_heads, groups=16, key_dim=128, value_dim=128),
        Attention(heads=heads, kv_heads=kv_heads, head_dim=256, rope=Rope(1e7, head_share=0.25)),
        mlp,
    )
    model = ModelConfig(
        vocab=248_320, hidden=hidden, max_positions=262_144, layers=every, tied_head=tied_head
    )
    return architecture.with_norms(model)


_08B = _sized(
    layers=24, hidden=1024, heads=8, kv_heads=2, value_heads=16, mlp=Mlp(width=3584), tied_head=True
)
_2B = _sized(layers=24, hidden=2048, heads=8, kv_heads=2, value_heads=16, mlp=Mlp(width=6144), tied_head=True)
_4B = _sized(
    layers=32, hidden=2560, heads=16, kv_heads=4, value_heads=32, mlp=Mlp(width=9216), tied_head=True
)
_9B = _sized(layers=32, hidden=4096, heads=16, kv_heads=4, value_heads=32, mlp=Mlp(width=12_288))
_27B = _sized(layers=64, hidden=5120, heads=24, kv_heads=4, value_heads=48, mlp=Mlp(width=17_408))
_A3B_MOE = architecture.mixture(Experts(256, 8, balance_weight=0.001), Mlp(width=512), shared_width=512)
_35B = _sized(layers=40, hidden=2048, heads=16, kv_heads=2, value_heads=32, mlp=_A3B_MOE)

KNOWN = {
    r"qwen3_5_0\.8b(_base)?|qwen/qwen3\.5-0\.8b(-base)?": _08B,
    r"qwen3_5_2b(_base)?|qwen/qwen3\.5-2b(-base)?": _2B,
    r"qwen3_5_4b(_base)?|qwen/qwen3\.5-4b(-base)?": _4B,
    r"qwen3_5_9b(_base)?|qwen/qwen3\.5-9b(-base)?": _9B,
    r"qwen3_[568]_27b|qwen/qwen3\.[568]-27b": _27B,
    r"qwen3_[56]_moe_35b_a3b(_base)?|qwen/qwen3\.[56]-35b-a3b(-base)?": _35B,
}
