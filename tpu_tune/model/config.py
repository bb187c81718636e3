"""The frozen description of a decoder, and the table of its weights."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tune.errors import UserError, suggest
from tpu_tune.moe.experts import Experts
from tpu_tune.ops.activations import Activation

BLOCK = "decoder_block/"
MTP = "decoder_block_mtp/"
"""The multi-token block."""
MTP_JOIN = f"{MTP}join/projection"
EMBEDDINGS = "token_embedding/embeddings"
HEAD = "token_embedding/reverse_embeddings"
POSITIONS = "position_embedding/embeddings"
FINAL_NORM = "final_normalization"
ROUTER = "decoder_block/router/kernel"
ROUTER_BIAS = "decoder_block/router/bias"
SLOTS = "decoder_block/router/slots"
"""Not a weight: while training moves experts between devices, it says where each lies in the banks."""

# Each block's projections: the kernel's dimensions in KerasHub's order, and those that it sums over.
_PROJECTIONS = {
    "attention/query": (("heads", "hidden", "head_dim"), ("hidden",)),
    "attention/key": (("kv_heads", "hidden", "head_dim"), ("hidden",)),
    "attention/value": (("kv_heads", "hidden", "head_dim"), ("hidden",)),
    "attention/attention_output": (("heads", "head_dim", "hidden"), ("heads", "head_dim")),
    "ffw_gating": (("hidden", "ffw"), ("hidden",)),
    "ffw_gating_2": (("hidden", "ffw"), ("hidden",)),
    "ffw_linear": (("ffw", "hidden"), ("ffw",)),
}
LORA_TARGETS = tuple(name.rpartition("/")[2] for name in _PROJECTIONS)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotary frequencies by `factor`."""

    factor: float
    band: tuple[int, float, float] | None = None
    """Llama 3's (context, low, high). Frequencies that turn more than `high` times in the context stay as
    they are, those that turn less than `low` times are slowed, and those between are blended."""


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: RopeScaling | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffw: int
    max_positions: int
    activation: Activation = "silu"
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0
    """Added to each norm's stored scale. Gemma stores its scales less 1."""
    layer_norm: bool = False
    """LayerNorm, with a mean and a bias, in place of RMSNorm."""
    post_norms: tuple[str, ...] = ()
    """Of "attention" and "ffw", those whose output is normalized too."""
    embedding_scale: float = 1.0
    rope: Rope | None = Rope()
    """None for a learned table of positions."""
    window: int | None = None
    """How many tokens, itself included, a token attends to."""
    local: tuple[bool, ...] | None = None
    """Which blocks keep to the window, if not all do."""
    local_rope: Rope | None = None
    """The rotation of those blocks, if they have their own."""
    tied_head: bool = True
    attention_bias: bool = False
    """Of the query, key and value."""
    output_bias: bool = False
    ffw_bias: bool = False
    gated: bool = True
    """Without a gate, the feed-forward has no `ffw_gating_2`."""
    query_key_norm: bool = False
    attention_scale: float | None = None
    """In place of 1 / √head_dim."""
    attention_cap: float | None = None
    """Scores become cap · tanh(score / cap), and logits likewise."""
    logit_cap: float | None = None
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    experts: Experts | None = None
    """With these, each block has a feed-forward of width `ffw` for each expert."""
    lora: Lora | None = None
    quantize: str | None = None
    """The integer type in which devices hold the blocks' kernels."""
    mtp_weight: float = 0.0
    """With this, training has one more block, which predicts the token after next."""

    def __post_init__(self) -> None:
        """Gives each model one spelling, so that equal models have equal specs."""
        plain: dict[str, Any] = {}
        if self.local is not None and not (self.window and any(self.local)):
            plain = {"window": None, "local": None, "local_rope": None}
        elif self.local is None or all(self.local):
            plain = {"rope": self.local_rope or self.rope, "local": None, "local_rope": None}
        elif self.local_rope == self.rope:
            plain = {"local_rope": None}
        if self.attention_scale == self.head_dim**-0.5:
            plain["attention_scale"] = None
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def local_blocks(self) -> tuple[bool, ...]:
        return self.local or (bool(self.window),) * self.layers

    def require_positions(self, count: int, fix: str) -> None:
        """Rotary positions go on for ever, but a table of them ends."""
        if not self.rope and count > self.max_positions:
            raise UserError(f"This model has {self.max_positions} positions, and {count} are needed. {fix}")


def differences(one: ModelConfig, other: ModelConfig) -> list[str]:
    """The fields in which two pretrained models compute something else, beyond rounding."""

    def shown(value: Any) -> str:
        if isinstance(value, Experts):
            value = (value.count, value.top_k, value.renormalize)
        return re.sub(r"\b\d+(\.\d+)?(e-?\d+)?", lambda number: f"{float(number[0]):.9g}", repr(value))

    names = (
        field.name for field in dataclasses.fields(ModelConfig) if field.name not in ("max_positions", "lora")
    )
    return [name for name in names if shown(getattr(one, name)) != shown(getattr(other, name))]


@dataclass(frozen=True)
class Weight:
    """One variable. A block's weight is stacked: it has the number of layers in front of `shape`."""

    path: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    inputs: tuple[str, ...] = ()
    """The dimensions that a matmul with this weight sums over."""

    @property
    def stacked(self) -> bool:
        return self.path.startswith(BLOCK)

    @property
    def layer(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_bank(self) -> bool:
        """Whether the first of `dims` counts experts, each of which has its own matrix."""
        return self.path.startswith(f"{BLOCK}experts/")

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dim for dim in self.dims[self.is_bank :] if dim not in self.inputs)

    @property
    def is_adapter(self) -> bool:
        return self.name in ("lora_a", "lora_b")


def weights(config: ModelConfig) -> dict[str, Weight]:
    """Every weight of the decoder, by path."""

    sizes: dict[str, Any] = vars(config) | {
        "rank": config.lora and config.lora.rank,
        "experts": config.experts and config.experts.count,
    }
    table = {
        path: Weight(path, dims, tuple(sizes[dim] for dim in dims), inputs)
        for path, dims, inputs in _entries(config)
    }
    return table | {weight.path: weight for weight in (_mtp_weights(config) if config.mtp_weight else ())}


def mtp_block(config: ModelConfig) -> ModelConfig:
    """The multi-token block as a model of its own: dense, as wide as a token's experts, with no window."""
    ffw = config.ffw * (config.experts.top_k if config.experts else 1)
    plain: dict[str, Any] = dict.fromkeys(("experts", "lora", "quantize", "window", "local", "local_rope"))
    return dataclasses.replace(config, layers=1, ffw=ffw, mtp_weight=0.0, **plain)


def _mtp_weights(config: ModelConfig) -> Iterator[Weight]:
    for weight in weights(mtp_block(config)).values():
        if weight.stacked:
            yield dataclasses.replace(weight, path=weight.path.replace(BLOCK, MTP))
        if "pre_ffw_norm" in weight.path:
            yield from (
                dataclasses.replace(weight, path=f"{MTP}{n}_norm/{weight.name}") for n in ("hidden", "next")
            )
    yield Weight(
        MTP_JOIN, ("halves", "hidden", "joined"), (2, config.hidden, config.hidden), ("halves", "hidden")
    )


def quantized_paths(config: ModelConfig) -> list[str]:
    kernels = (path for path, weight in weights(config).items() if weight.stacked and weight.name == "kernel")
    return [path for path in kernels if config.quantize and path != ROUTER]


def _entries(config: ModelConfig) -> Iterator[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    yield EMBEDDINGS, ("vocab", "hidden"), ("hidden",)
    if not config.tied_head:
        yield HEAD, ("hidden", "vocab"), ("hidden",)
    if not config.rope:
        yield POSITIONS, ("max_positions", "hidden"), ("hidden",)
    leaves = ("scale", "bias") if config.layer_norm else ("scale",)
    for norm in ("pre_attention", "pre_ffw", *(f"post_{name}" for name in config.post_norms)):
        yield from ((f"{BLOCK}{norm}_norm/{leaf}", ("hidden",), ()) for leaf in leaves)
    for name in ("query", "key") if config.query_key_norm else ():
        yield f"{BLOCK}attention/{name}_norm/scale", ("head_dim",), ()
    if config.experts:
        yield ROUTER, ("hidden", "experts"), ("hidden",)
        if config.experts.bias_rate:
            yield ROUTER_BIAS, ("experts",), ()
    for name, (dims, inputs) in _PROJECTIONS.items():
        if name == "ffw_gating_2" and not config.gated:
            continue
        outputs = tuple(dim for dim in dims if dim not in inputs)
        bank = ("experts",) if config.experts and name.startswith("ffw") else ()
        layer = BLOCK + "/".join((*bank, name))
        yield f"{layer}/kernel", (*bank, *dims), inputs
        in_attention = config.output_bias if name.endswith("output") else config.attention_bias
        if in_attention if name.startswith("attention/") else config.ffw_bias:
            yield f"{layer}/bias", outputs, ()
        if config.lora and name.rpartition("/")[2] in config.lora.targets:
            yield f"{layer}/lora_a", (*bank, *inputs, "rank"), inputs
            yield f"{layer}/lora_b", (*bank, "rank", *outputs), ("rank",)
    yield from ((f"{FINAL_NORM}/{leaf}", ("hidden",), ()) for leaf in leaves)


def lora_targets(names: Sequence[str]) -> tuple[str, ...]:
    """The kernels that `names` asks for, in the model's order."""
    for name in names:
        if name not in (*LORA_TARGETS, "all"):
            raise UserError(
                f"The LoRA target '{name}' matches no kernel. {suggest(name, (*LORA_TARGETS, 'all'))}"
            )
    return tuple(target for target in LORA_TARGETS if target in names or "all" in names)
