"""The frozen description of a decoder, and the table of its weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tune.errors import UserError, suggest
from tpu_tune.moe.experts import Experts
from tpu_tune.ops.activations import Activation

BLOCK = "decoder_block/"
EMBEDDINGS = "token_embedding/embeddings"
HEAD = "token_embedding/reverse_embeddings"
FINAL_NORM = "final_normalization/scale"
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
    """Slows the rotary frequencies by `factor`. With `band`, as Llama 3 does: wavelengths shorter than
    the band stay as they are, longer ones are slowed, and those inside it are blended."""

    factor: float
    band: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Spec:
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
    embedding_scale: float = 1.0
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    window: int | None = None
    """How many tokens, itself included, a token attends to."""
    tied_head: bool = True
    attention_bias: bool = False
    ffw_bias: bool = False
    query_key_norm: bool = False
    attention_scale: float | None = None
    """In place of 1 / √head_dim."""
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    experts: Experts | None = None
    """With these, each block has a feed-forward of width `ffw` for each expert."""
    lora: Lora | None = None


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


def weights(spec: Spec) -> dict[str, Weight]:
    """Every weight of the decoder, by path."""

    sizes: dict[str, Any] = vars(spec) | {
        "rank": spec.lora and spec.lora.rank,
        "experts": spec.experts and spec.experts.count,
    }
    return {
        path: Weight(path, dims, tuple(sizes[dim] for dim in dims), inputs)
        for path, dims, inputs in _entries(spec)
    }


def _entries(spec: Spec) -> Iterator[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    yield EMBEDDINGS, ("vocab", "hidden"), ("hidden",)
    if not spec.tied_head:
        yield HEAD, ("hidden", "vocab"), ("hidden",)
    for norm in ("pre_attention_norm", "pre_ffw_norm"):
        yield f"{BLOCK}{norm}/scale", ("hidden",), ()
    for name in ("query", "key") if spec.query_key_norm else ():
        yield f"{BLOCK}attention/{name}_norm/scale", ("head_dim",), ()
    if spec.experts:
        yield ROUTER, ("hidden", "experts"), ("hidden",)
        if spec.experts.bias_rate:
            yield ROUTER_BIAS, ("experts",), ()
    for name, (dims, inputs) in _PROJECTIONS.items():
        outputs = tuple(dim for dim in dims if dim not in inputs)
        bank = ("experts",) if spec.experts and name.startswith("ffw") else ()
        layer = BLOCK + "/".join((*bank, name))
        yield f"{layer}/kernel", (*bank, *dims), inputs
        if spec.attention_bias if name.startswith("attention/") else spec.ffw_bias:
            yield f"{layer}/bias", outputs, ()
        if spec.lora and name.rpartition("/")[2] in spec.lora.targets:
            yield f"{layer}/lora_a", (*bank, *inputs, "rank"), inputs
            yield f"{layer}/lora_b", (*bank, "rank", *outputs), ("rank",)
    yield FINAL_NORM, ("hidden",), ()


def lora_targets(names: Sequence[str]) -> tuple[str, ...]:
    """The kernels that `names` asks for, in the model's order."""
    for name in names:
        if name not in (*LORA_TARGETS, "all"):
            raise UserError(
                f"The LoRA target '{name}' matches no kernel. {suggest(name, (*LORA_TARGETS, 'all'))}"
            )
    return tuple(target for target in LORA_TARGETS if target in names or "all" in names)
