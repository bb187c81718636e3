"""DeepSeek-V3 and models in its form: latent attention, a few dense layers, and then many small experts
beside a shared one. The router scores with a sigmoid, chooses within groups, and has a pretrained bias.
"""

from dataclasses import replace
from typing import Any

from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.latent_attention import LatentAttention
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import SHARED_EXPERT, Moe
from tpu_tune.model.layers.rope import Yarn
from tpu_tune.moe.experts import Experts


def _read_hf(config: ConfigReader) -> ModelConfig:
    config.allow("ep_size|seq_aux|num_(nextn_predict|mtp)_layers")
    config.require("moe_layer_freq", 1)
    attention, dense = _read_attention(config), hf.read_mlp(config)
    moe, first_sparse = _read_moe(config, dense), config.count_or_zero("first_k_dense_replace", 3)
    layers = [
        LayerConfig(attention, moe if n >= first_sparse else dense) for n in range(hf.read_depth(config))
    ]
    return hf.read_model(config, layers, max_positions=4096)


def _read_attention(config: ConfigReader) -> LatentAttention:
    config.allow("head_dim|qk_head_dim")  # transformers writes them, and computes them anew.
    heads, rope_dim = config.count("num_attention_heads"), config.count("qk_rope_head_dim", 64)
    config.require("num_key_value_heads", heads, None)
    if rope_dim % 2:
        config.refuse("qk_rope_head_dim", "rotary positions need an even size")
    head_dim = config.count("qk_nope_head_dim", 128) + rope_dim
    rope = replace(hf_rope.read(config), interleaved=config.switch("rope_interleave", True))
    hf_rope.check_fit(config, rope, rope_dim)
    sharpening = 1.0  # Of the whole of a query and a key, and not only of what rotates.
    if isinstance(rope.scaling, Yarn):
        sharpening = rope.scaling.sharpening(hf_rope.parameters(config).number_or_zero("mscale_all_dim"))
    has_bias = config.switch("attention_bias", False)
    return LatentAttention(
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        latent_dim=config.count("kv_lora_rank", 512),
        query_latent_dim=config.optional_count("q_lora_rank", 1536),
        rope_dim=rope_dim,
        value_dim=config.count("v_head_dim", 128),
        rope=rope,
        scale=head_dim**-0.5 * sharpening**2,
        qkv_bias=has_bias,
        output_bias=has_bias,
    )


def _read_moe(config: ConfigReader, dense: Mlp) -> Moe:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    count, groups = config.count("n_routed_experts", 256), config.count("n_group", 8)
    top_k, top_groups = config.count("num_experts_per_tok", 8), config.count("topk_group", 4)
    if count % groups or count < 2 * groups:
        config.refuse("n_group", f"it must divide the {count} experts into groups of two or more")
    if top_groups > groups:
        config.refuse("topk_group", f"it must be at most the {groups} groups")
    if top_k > top_groups * count // groups:
        config.refuse(
            "num_experts_per_tok", f"the chosen groups have only {top_groups * count // groups} experts"
        )
    experts = Experts(
        count,
        top_k,
        scores="sigmoid",
        renormalize=config.switch("norm_topk_prob", True),
        balance_weight=config.number_or_zero("aux_loss_alpha"),
        has_pretrained_bias=True,
        scale=config.number("routed_scaling_factor", 2.5),
        groups=groups,
        top_groups=top_groups,
    )
    width = config.count("moe_intermediate_size", 2048)
    shared = replace(dense, width=width * config.count("n_shared_experts", 1), prefix=SHARED_EXPERT)
    return Moe(experts=experts, width=width, activation=dense.activation, shared=shared)


def _write_layers(model: ModelConfig) -> dict[str, Any]:
    dense = len(model.layers) - len(model.expert_layers)
    return hf.write_depth(model) | {"first_k_dense_replace": dense, "num_nextn_predict_layers": 0}


_IN_A_LAYER = {
    "attention/query_down": "self_attn.q_a_proj",
    "attention/query_down_norm": "self_attn.q_a_layernorm",
    "attention/key_value_down": "self_attn.kv_a_proj_with_mqa",
    "attention/key_value_down_norm": "self_attn.kv_a_layernorm",
    "attention/query_up": "self_attn.q_b_proj",
    "attention/key_value_up": "self_attn.kv_b_proj",
    "router": "mlp.gate",
    **{f"experts/{ours}": f"mlp.experts.{{expert}}.{theirs}" for ours, theirs in hf.MLP_PROJECTIONS.items()},
    **{SHARED_EXPERT + ours: f"mlp.shared_experts.{theirs}" for ours, theirs in hf.MLP_PROJECTIONS.items()},
}
_HF = hf.HfFamily(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    read_config=_read_hf,
    write_layers=_write_layers,
    modules=hf.MODULES | {ours: f"model.layers.{{}}.{theirs}" for ours, theirs in _IN_A_LAYER.items()},
    tensors={"router/bias": "model.layers.{}.mlp.gate.e_score_correction_bias"},
    experts_module="mlp.experts",
    # The layer for multi-token prediction, with which servers draft tokens.
    spare=lambda model: (f"model.layers.{len(model.layers)}.",),
)

# Published models

_ATTENTION = LatentAttention(
    heads=128, kv_heads=128, head_dim=192, latent_dim=512, query_latent_dim=1536, rope_dim=64, value_dim=128
)
_MOE = Moe(
    experts=Experts(256, 8, scores="sigmoid", has_pretrained_bias=True, scale=2.5, groups=8, top_groups=4),
    width=2048,
    shared=Mlp(width=2048, prefix=SHARED_EXPERT),
)
_671B = ModelConfig(
    vocab=129_280,
    hidden=7168,
    max_positions=163_840,
    layers=(LayerConfig(_ATTENTION, Mlp(width=18_432)),) * 3 + (LayerConfig(_ATTENTION, _MOE),) * 58,
    tied_head=False,
)

FAMILY = Family(hf=(_HF,), known_sizes={r"deepseek-ai/deepseek-(v3(\.1)?(-base|-0324)?|r1(-0528)?)": _671B})
