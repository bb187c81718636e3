"""A family's Hugging Face form, and the config fields and tensor names that most share with Llama.

The keywords of the `read_` functions are a family's defaults, for a config that leaves the field out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.layers import attention_of, linear_rope, mlp_of, moe_of, rope_of
from tpu_tune.families.common.stored_tensors import DimGroups, StoredTensor, is_bias, stored_tensors
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.rope import Rope, RopeScaling
from tpu_tune.model.weight import Role, Weight
from tpu_tune.model.weight_table import EMBEDDINGS, FINAL_NORM, HEAD
from tpu_tune.moe.experts import Experts
from tpu_tune.ops.activations import Activation

MODULES = {
    EMBEDDINGS: "model.embed_tokens",
    HEAD: "lm_head",
    "pre_attention_norm": "model.layers.{}.input_layernorm",
    "attention/query": "model.layers.{}.self_attn.q_proj",
    "attention/key": "model.layers.{}.self_attn.k_proj",
    "attention/value": "model.layers.{}.self_attn.v_proj",
    "attention/attention_output": "model.layers.{}.self_attn.o_proj",
    "attention/query_norm": "model.layers.{}.self_attn.q_norm",
    "attention/key_norm": "model.layers.{}.self_attn.k_norm",
    "pre_ffw_norm": "model.layers.{}.post_attention_layernorm",
    "ffw_gating": "model.layers.{}.mlp.gate_proj",
    "ffw_gating_2": "model.layers.{}.mlp.up_proj",
    "ffw_linear": "model.layers.{}.mlp.down_proj",
    FINAL_NORM: "model.norm",
}
GLOBAL, LOCAL = "full_attention", "sliding_attention"
"""The values of `layer_types`."""

_ROPE_BAND = ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor")


@dataclass(frozen=True, kw_only=True)
class HfFamily:
    """One model type of transformers: its `config.json` in both directions, and its tensors' names."""

    model_type: str
    architecture: str
    read_config: Callable[[ConfigReader], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]]
    """Need not check that this type can hold the model: `families.describe` reads the result back."""
    modules: Mapping[str, str]
    """Hugging Face's module for each `Weight.module`, or `Weight.name`. `{}` is the layer's number.

    With `{expert}`, each expert has a tensor of its own. Weights with the same module share one tensor.
    """
    layer_fields: tuple[str, ...] = ("num_hidden_layers",)
    """The fields of `write_config` that count the layers or tell them apart."""
    text_config: str = ""
    """The field that holds the language model's config, in a multimodal model."""
    experts_module: str = ""
    """What a layer calls its experts once transformers has loaded them, which is what PEFT sees."""
    carried: tuple[str, ...] = ()
    """How the names start of tensors that are not tuned, and go to an export as they are."""
    loaded_as: tuple[str, str] = ("", "")
    """The start of the modules' names in files, and what transformers makes of it."""

    def module(self, weight: Weight) -> str:
        return self.modules.get(weight.name) or self.modules[weight.module]

    def storage(self, model: ModelConfig) -> list[StoredTensor]:
        return stored_tensors(model, self._pattern, torch_groups)

    def with_layers(self, config: dict[str, Any], model: ModelConfig) -> dict[str, Any]:
        """`config` for a `model` that has the same kinds of layer in another number or order."""
        written = self.write_config(model)
        if not self.text_config:
            return config | {name: written[name] for name in self.layer_fields}
        changed = {name: written[self.text_config][name] for name in self.layer_fields}
        return config | {self.text_config: (config.get(self.text_config) or {}) | changed}

    def _pattern(self, weight: Weight) -> str:
        return f"{self.module(weight)}.{'bias' if is_bias(weight) else 'weight'}"


def torch_groups(weight: Weight) -> DimGroups:
    """A torch Linear is (outputs, inputs), and an Embedding has our order."""
    if weight.role is Role.EMBEDDING:
        return tuple((dim,) for dim in weight.dims)
    return tuple(dims for dims in (weight.expert_dims, weight.outputs, weight.inputs) if dims)


def read_depth(config: ConfigReader) -> int:
    return config.count("num_hidden_layers")


def read_model(
    config: ConfigReader,
    layers: Iterable[LayerConfig],
    *,
    max_positions: int,
    norm_epsilon: float = 1e-6,
    tied_head: bool = False,
) -> ModelConfig:
    return ModelConfig(
        vocab=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        max_positions=config.count("max_position_embeddings", max_positions),
        layers=tuple(layers),
        norm=Norm(config.number("rms_norm_eps", norm_epsilon)),
        tied_head=config.switch("tie_word_embeddings", tied_head),
    )


def read_attention(
    config: ConfigReader, rope: Rope, *, kv_heads: int | None = None, head_dim: int | None = None
) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return Attention(
        heads=heads,
        kv_heads=config.kv_heads(heads, kv_heads),
        head_dim=config.head_dim(head_dim or hidden // heads),
        rope=rope,
    )


def with_biases(config: ConfigReader, attention: Attention) -> Attention:
    """With a bias on all four projections, if `attention_bias` asks for it."""
    has_bias = config.switch("attention_bias", False)
    return replace(attention, qkv_bias=has_bias, output_bias=has_bias)


def read_mlp(config: ConfigReader) -> Mlp:
    return Mlp(width=config.count("intermediate_size"), activation=config.activation("hidden_act", "silu"))


def read_experts(config: ConfigReader, *, count: int, top_k: int) -> Experts:
    count = config.count("num_local_experts", config.count("num_experts", count))
    top_k = config.count("num_experts_per_tok", top_k)
    if top_k > count:
        config.refuse("num_experts_per_tok", f"it must be from 1 to the {count} experts")
    return Experts(count, top_k, balance_weight=config.loss_weight("router_aux_loss_coef", 0.001))


def read_is_local(config: ConfigReader, default: Sequence[bool]) -> Sequence[bool]:
    """Whether each layer has the sliding window, by `layer_types`."""
    types = config.get("layer_types")
    if types is None:
        return default
    has_one_each = isinstance(types, list) and len(types) == len(default)
    if not has_one_each or any(name not in (GLOBAL, LOCAL) for name in types):
        config.refuse("layer_types", f"it must name {GLOBAL} or {LOCAL} for each of {len(default)} layers")
    return [name == LOCAL for name in types]


def read_rope(config: ConfigReader, *, theta: float = 10_000.0) -> Rope:
    """From transformers 5's `rope_parameters`, or from the older `rope_theta` and `rope_scaling`."""
    _refuse_partial_rotation(config)
    theta = config.number("rope_theta", theta)
    if not config.get("rope_scaling"):
        return read_rope_parameters(config.part("rope_parameters"), theta)
    rope = read_rope_parameters(config.part("rope_scaling"), theta)
    # Our exports have both spellings.
    if config.get("rope_parameters") and read_rope_parameters(config.part("rope_parameters"), theta) != rope:
        config.refuse("rope_parameters", "rope_theta and rope_scaling say otherwise. Keep one spelling")
    return rope


def read_rope_parameters(parameters: ConfigReader, theta: float) -> Rope:
    """From an object such as `rope_scaling`, which may have a theta of its own."""
    _refuse_partial_rotation(parameters)
    theta = parameters.number("rope_theta", theta)
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return linear_rope(theta, parameters.number("factor"))
    if kind != "llama3":
        name = "rope_type" if "rope_type" in parameters else "type"
        parameters.refuse(name, "the known rope types are default, linear and llama3")
    band = parameters.rope_band(*_ROPE_BAND)
    return Rope(theta, RopeScaling(parameters.number("factor"), band))


def _refuse_partial_rotation(config: ConfigReader) -> None:
    if config.get("partial_rotary_factor") not in (None, 1):
        config.refuse("partial_rotary_factor", "tpu-tune rotates whole heads only")


def write_model(model: ModelConfig) -> dict[str, Any]:
    """The fields of `read_model`, `read_attention`, `read_mlp` and `read_rope`."""
    attention, mlp = attention_of(model), mlp_of(model)
    return {
        "vocab_size": model.vocab,
        "num_hidden_layers": len(model.layers),
        "hidden_size": model.hidden,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "intermediate_size": mlp.width,
        "max_position_embeddings": model.max_positions,
        "hidden_act": write_activation(mlp.activation),
        "rms_norm_eps": model.norm.epsilon,
        "tie_word_embeddings": model.tied_head,
        **write_rope(rope_of(model)),
    }


def write_activation(activation: Activation) -> str:
    return "gelu_pytorch_tanh" if activation == "gelu_tanh" else activation


def write_experts(model: ModelConfig, count_field: str = "num_local_experts") -> dict[str, Any]:
    experts = moe_of(model).experts
    return {
        count_field: experts.count,
        "num_experts_per_tok": experts.top_k,
        "router_aux_loss_coef": experts.balance_weight,
    }


def write_layer_types(model: ModelConfig) -> list[str]:
    return [LOCAL if attention.window else GLOBAL for attention in model.attentions]


def write_rope(rope: Rope) -> dict[str, Any]:
    """In the older spelling, which every version of transformers reads."""
    scaling: dict[str, Any] | None = None
    if rope.scaling and rope.scaling.band:
        scaling = {"rope_type": "llama3", "factor": rope.scaling.factor}
        scaling |= zip(_ROPE_BAND, rope.scaling.band, strict=True)
    elif rope.scaling:
        scaling = {"rope_type": "linear", "factor": rope.scaling.factor}
    return {"rope_theta": rope.theta, "rope_scaling": scaling}


def with_rope_theta(config: dict[str, Any], model: ModelConfig) -> dict[str, Any]:
    """Repeats transformers 5's `rope_parameters` in the older spelling, the only one that Ollama reads.

    That spelling has one rotation, so a model with several stays as it is.
    """
    ropes = {attention.rope for attention in model.attentions}
    if not config.get("rope_parameters") or len(ropes) > 1:
        return config
    return config | {name: value for name, value in write_rope(rope_of(model)).items() if value}
