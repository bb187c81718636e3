"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and a clamp.

Its files hold all of a layer's experts in our order of dimensions, with gate and up in alternating columns.
"""

from dataclasses import replace

from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.families.common.layers import all_but_last_of, local_and_global
from tpu_tune.families.common.stored_tensors import DimGroups
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.moe import Moe
from tpu_tune.model.weight import Weight
from tpu_tune.moe.experts import Experts
from tpu_tune.ops.activations import ClampedSwiglu

_WINDOW, _CLAMP, _BALANCE_WEIGHT = 128, ClampedSwiglu(alpha=1.702, limit=7.0), 0.001
_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def _read_hf(config: ConfigReader) -> ModelConfig:
    config.allow("experts_per_token|initial_context_length")  # OpenAI's own names for two other fields.
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config.override("rope_parameters", _USUAL_ROPE)
    config.set_defaults({"attention_bias": True})
    attention = hf.read_attention(config, hf_rope.read(config, theta=150_000.0), kv_heads=8, head_dim=64)
    attentions = local_and_global(
        replace(hf.with_biases(config, attention), sinks=True),
        hf.read_is_local(config, all_but_last_of(2, hf.read_depth(config))),
        config.optional_count("sliding_window", _WINDOW),
    )
    moe = _read_moe(config)
    layers = [LayerConfig(each, moe) for each in attentions]
    return hf.read_model(config, layers, max_positions=131_072, norm_epsilon=1e-5)


def _read_moe(config: ConfigReader) -> Moe:
    config.require("hidden_act", "silu")
    experts = hf.read_experts(config, count=128, top_k=4)
    # The published 0.9 would outweigh the loss on the data. transformers adds it only with this switch.
    if not config.switch("output_router_logits", False):
        experts = replace(experts, balance_weight=min(experts.balance_weight, _BALANCE_WEIGHT))
    clamp = ClampedSwiglu(
        config.number("swiglu_alpha", _CLAMP.alpha), config.number("swiglu_limit", _CLAMP.limit)
    )
    return Moe(experts=experts, width=config.count("intermediate_size"), clamp=clamp, bias=True)


def _groups(weight: Weight) -> DimGroups:
    is_of_experts = weight.name.startswith("experts/")
    return tuple((dim,) for dim in weight.dims) if is_of_experts else hf.torch_groups(weight)


_EXPERT_TENSORS = {"ffw_gating": "gate_up_proj", "ffw_gating_2": "gate_up_proj", "ffw_linear": "down_proj"}
_HF = hf.HfFamily(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    read_config=_read_hf,
    write_layers=hf.write_depth_and_types,
    modules=hf.MODULES | {"router": "model.layers.{}.mlp.router"},
    tensors={
        "attention/sinks": "model.layers.{}.self_attn.sinks",
        **{
            f"experts/{ours}/{leaf}": f"model.layers.{{}}.mlp.experts.{theirs}{ending}"
            for ours, theirs in _EXPERT_TENSORS.items()
            for leaf, ending in (("kernel", ""), ("bias", "_bias"))
        },
    },
    groups=_groups,
    joining="alternating",
    experts_module="mlp.experts",
)

# Published models


def _sized(*, layers: int, experts: int) -> ModelConfig:
    attention = Attention(heads=64, kv_heads=8, head_dim=64, qkv_bias=True, output_bias=True, sinks=True)
    moe = Moe(
        experts=Experts(experts, 4, balance_weight=_BALANCE_WEIGHT), width=2880, clamp=_CLAMP, bias=True
    )
    every = tuple(
        LayerConfig(each, moe) for each in local_and_global(attention, all_but_last_of(2, layers), _WINDOW)
    )
    return ModelConfig(vocab=201_088, hidden=2880, max_positions=131_072, layers=every, tied_head=False)


FAMILY = Family(
    hf=(_HF,),
    known_sizes={
        r"openai/gpt-oss-20b": _sized(layers=24, experts=32),
        r"openai/gpt-oss-120b": _sized(layers=36, experts=128),
    },
)
