"""What sets one Gemma 4 apart from another, in no file format's words, and the layers that follow from it.

Unlike earlier Gemmas, its norms store their scales as they are, and its attention scores are not scaled.
"""

from dataclasses import dataclass, replace

from tpu_tune.families.common.layers import attention_of, local_attention_of
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe_beside_mlp import MoeBesideMlp
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.per_layer_input import PerLayerInput
from tpu_tune.model.layers.rope import Rope
from tpu_tune.moe.experts import Experts
from tpu_tune.ops.activations import Activation

LOCAL_ROPE, GLOBAL_ROPE = Rope(10_000.0), Rope(1e6, pair_share=0.25)
BALANCE_WEIGHT = 0.001
"""No config of this family states one."""


@dataclass(frozen=True, kw_only=True)
class Gemma4:
    vocab: int
    hidden: int
    max_positions: int
    is_local: tuple[bool, ...]
    """For each layer."""
    window: int
    heads: int
    kv_heads: int
    global_kv_heads: int
    head_dim: int = 256
    global_head_dim: int = 512
    local_rope: Rope = LOCAL_ROPE
    global_rope: Rope = GLOBAL_ROPE
    attention_bias: bool = False
    global_keys_as_values: bool = False
    shared_kv_layers: int = 0
    """The last so many reuse the keys and values of the last earlier layer of their type."""
    width: int
    activation: Activation = "gelu_tanh"
    doubles_shared_mlp: bool = False
    """Whether the layers that reuse keys have an MLP of twice the width."""
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    per_layer_width: int = 0
    per_layer_vocab: int = 0
    norm_epsilon: float = 1e-6
    logit_cap: float | None = None
    tied_head: bool = True

    @property
    def first_shared(self) -> int:
        """The number of the first layer that reuses keys."""
        return len(self.is_local) - self.shared_kv_layers

    def model_config(self) -> ModelConfig:
        return ModelConfig(
            vocab=self.vocab,
            hidden=self.hidden,
            max_positions=self.max_positions,
            layers=tuple(map(self._layer, range(len(self.is_local)))),
            norm=Norm(self.norm_epsilon),
            embedding_scale=self.hidden**0.5,
            tied_head=self.tied_head,
            logit_cap=self.logit_cap,
        )

    def _layer(self, number: int) -> LayerConfig:
        is_doubled = self.doubles_shared_mlp and number >= self.first_shared
        mlp = Mlp(width=self.width * (2 if is_doubled else 1), activation=self.activation)
        layer = LayerConfig(self._attention(number), mlp, post_norms=("attention", "ffw"), has_scalar=True)
        if self.experts:
            experts = Experts(self.experts, self.top_k, balance_weight=BALANCE_WEIGHT)
            moe = MoeBesideMlp(
                experts=experts, width=self.expert_width, activation=self.activation, shared=mlp
            )
            layer = replace(layer, mlp=moe, pre_norms=("attention",))
        if self.per_layer_width:
            own = PerLayerInput(
                width=self.per_layer_width, vocab=self.per_layer_vocab, activation=self.activation
            )
            layer = replace(layer, per_layer_input=own, post_norms=(*layer.post_norms, "per_layer_input"))
        return layer

    def _attention(self, number: int) -> Attention:
        is_local = self.is_local[number]
        attention = Attention(
            heads=self.heads,
            kv_heads=self.kv_heads if is_local else self.global_kv_heads,
            head_dim=self.head_dim if is_local else self.global_head_dim,
            rope=self.local_rope if is_local else self.global_rope,
            window=self.window if is_local else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            query_key_norm=True,
            value_norm=True,
            keys_as_values=self.global_keys_as_values and not is_local,
            scale=1.0,
        )
        if is_local not in self.is_local[self.first_shared :]:
            return attention
        # All earlier layers give, and the last one's keys remain. So they are one kind, which is traced once.
        return replace(attention, kv_sharing="gives" if number < self.first_shared else "takes")

    @classmethod
    def nearest_to(cls, model: ModelConfig) -> "Gemma4":
        """For a Gemma 4, its `model_config` is `model` again."""
        local, full, moe, own = (
            local_attention_of(model),
            attention_of(model),
            model.moe,
            model.per_layer_input,
        )
        mlps = [part for layer in model.layers for part in layer.mlp.parts() if isinstance(part, Mlp)]
        mlps = mlps or [Mlp(width=model.hidden)]
        return cls(
            vocab=model.vocab,
            hidden=model.hidden,
            max_positions=model.max_positions,
            is_local=tuple(bool(attention.window) for attention in model.attentions),
            window=local.window or model.max_positions,
            heads=full.heads,
            kv_heads=local.kv_heads,
            global_kv_heads=full.kv_heads,
            head_dim=local.head_dim,
            global_head_dim=full.head_dim,
            local_rope=local.rope or LOCAL_ROPE,
            global_rope=full.rope or GLOBAL_ROPE,
            attention_bias=full.qkv_bias,
            global_keys_as_values=full.keys_as_values,
            shared_kv_layers=sum(attention.kv_sharing == "takes" for attention in model.attentions),
            width=mlps[0].width,
            activation=mlps[0].activation,
            doubles_shared_mlp=mlps[-1].width == 2 * mlps[0].width,
            experts=moe.experts.count if moe else 0,
            top_k=moe.experts.top_k if moe else 0,
            expert_width=moe.width if moe else 0,
            per_layer_width=own.width if own else 0,
            per_layer_vocab=own.vocab if own else 0,
            norm_epsilon=model.norm.epsilon,
            logit_cap=model.logit_cap,
            tied_head=model.tied_head,
        )
