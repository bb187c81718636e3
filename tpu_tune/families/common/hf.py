"""A family's Hugging Face form, and the config fields and tensor names that most share with Llama.

The keywords of the `read_` functions are a family's defaults, for a config that leaves the field out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tpu_tune.families.common import hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.hf_rope import GLOBAL, LOCAL
from tpu_tune.families.common.layers import attention_of, mlp_of, moe_of, rope_of
from tpu_tune.families.common.stored_tensors import DimGroups, Joining, StoredTensor, is_bias, stored_tensors
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import DOWN, GATE, UP, Mlp
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.rope import Rope, Yarn
from tpu_tune.model.weight import Role, Weight
from tpu_tune.model.weight_table import EMBEDDINGS, FINAL_NORM, HEAD
from tpu_tune.moe.experts import Experts
from tpu_tune.ops.activations import Activation

MLP_PROJECTIONS = {GATE: "gate_proj", UP: "up_proj", DOWN: "down_proj"}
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
    **{ours: "model.layers.{}.mlp." + theirs for ours, theirs in MLP_PROJECTIONS.items()},
    FINAL_NORM: "model.norm",
}


def torch_groups(weight: Weight) -> DimGroups:
    """A torch Linear is (outputs, inputs), and an Embedding has our order."""
    if weight.role is Role.EMBEDDING:
        return tuple((dim,) for dim in weight.dims)
    if weight.role is Role.CONVOLUTION:  # With a dimension of 1 for each channel's inputs.
        return weight.outputs, (), weight.inputs
    return tuple(dims for dims in (weight.expert_dims, weight.outputs, weight.inputs) if dims)


def write_depth(model: ModelConfig) -> dict[str, Any]:
    return {"num_hidden_layers": len(model.layers)}


@dataclass(frozen=True, kw_only=True)
class HfFamily:
    """One model type of transformers: its `config.json`, and its tensors' names."""

    model_type: str
    architecture: str
    read_config: Callable[[ConfigReader], ModelConfig]
    write_config: Callable[[ModelConfig], dict[str, Any]] | None = None
    """For a type that presets or `grow --experts` are converted to. Other exports keep their source's config.

    It need not check that this type can hold the model: `families.describe` reads the result back.
    """
    write_layers: Callable[[ModelConfig], dict[str, Any]] = write_depth
    """The fields that count the layers or tell them apart."""
    modules: Mapping[str, str]
    """Hugging Face's module for each `Weight.module`, or `Weight.name`. `{}` is the layer's number.

    With `{expert}`, each expert has a tensor of its own. Weights with the same module share one tensor.
    """
    tensors: Mapping[str, str] = field(default_factory=dict)
    """By `Weight.name`, the whole names of tensors that are no module's `weight` or `bias`."""
    groups: Callable[[Weight], DimGroups] = torch_groups
    joining: Joining = "blocks"
    text_config: str = ""
    """The field that holds the language model's config, in a multimodal model."""
    experts_module: str = ""
    """What a layer calls its experts once transformers has loaded them, which is what PEFT sees."""
    carried: tuple[str, ...] = ()
    """How the names start of a vision or audio tower's tensors. They go to an export as they are."""
    spare: Callable[[ModelConfig], tuple[str, ...]] = lambda _: ()
    """The same for tensors of the language model that transformers does not load, but other tools may."""
    loaded_as: tuple[str, str] = ("", "")
    """The start of the modules' names in files, and what transformers makes of it."""
    other_body: str = ""
    """What some files and adapters have in place of `loaded_body`, if transformers has two classes for it."""
    split_experts: Mapping[str, str] = field(default_factory=dict)
    """In place of some `tensors`, for the files that have one for each expert."""
    needs_start_token: bool = False
    """Whether it was trained with one before every text, although some of its tokenizers add none."""
    is_causal_lm: bool = True
    """Whether `AutoModelForCausalLM` loads all of it. If not, `AutoModelForImageTextToText` does."""

    def module(self, weight: Weight) -> str:
        return self.modules.get(weight.name) or self.modules[weight.module]

    @property
    def loaded_body(self) -> str:
        """How the names start of the language model's modules, but for its head, once it is loaded."""
        return self.modules[EMBEDDINGS].replace(*self.loaded_as, 1).rpartition(".")[0] + "."

    def with_own_body(self, name: str, start: str = "") -> str:
        """The name of a tensor in the language model, which comes after `start`, without `other_body`."""
        for part in ("layers.", "embed_tokens.", "norm.") if self.other_body else ():
            if name.startswith(start + self.other_body + part):
                return start + self.loaded_body + name.removeprefix(start + self.other_body)
        return name

    def storage(self, model: ModelConfig) -> list[StoredTensor]:
        return stored_tensors(model, self._pattern, self.groups, self.joining)

    def with_text_fields(self, config: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        """`config` with these fields in the language model's part."""
        if not self.text_config:
            return config | fields
        return config | {self.text_config: (config.get(self.text_config) or {}) | fields}

    def _pattern(self, weight: Weight) -> str:
        return (
            self.tensors.get(weight.name)
            or f"{self.module(weight)}.{'bias' if is_bias(weight) else 'weight'}"
        )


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
    model = ModelConfig(
        vocab=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        max_positions=config.count("max_position_embeddings", max_positions),
        layers=tuple(layers),
        norm=Norm(config.number("rms_norm_eps", norm_epsilon)),
        tied_head=config.switch("tie_word_embeddings", tied_head),
    )
    # Those who add YaRN to a config seldom raise its positions too.
    scaling = rope_of(model).scaling
    stretched = int(scaling.factor * scaling.context) if isinstance(scaling, Yarn) else 0
    return replace(model, max_positions=max(model.max_positions, stretched))


def read_attention(
    config: ConfigReader, rope: Rope | None, *, kv_heads: int | None = None, head_dim: int | None = None
) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.head_dim(head_dim or hidden // heads)
    if rope:
        hf_rope.check_fit(config, rope, head_dim)
    return Attention(heads=heads, kv_heads=config.kv_heads(heads, kv_heads), head_dim=head_dim, rope=rope)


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
    return Experts(count, top_k, balance_weight=config.number_or_zero("router_aux_loss_coef", 0.001))


def read_is_local(config: ConfigReader, default: Sequence[bool]) -> Sequence[bool]:
    """Whether each layer has the sliding window, by `layer_types`."""
    return config.layer_types(default, yes=[LOCAL], no=[GLOBAL])


def write_model(model: ModelConfig) -> dict[str, Any]:
    """The fields of `read_model`, `read_attention`, `read_mlp` and `hf_rope.read`."""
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
        **hf_rope.write(rope_of(model)),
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


def write_depth_and_types(model: ModelConfig) -> dict[str, Any]:
    return write_depth(model) | {"layer_types": write_layer_types(model)}
