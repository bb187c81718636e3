"""The frozen description of a decoder, and the table of its weights."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tpu_tune.errors import UserError, suggest

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

BLOCK = "decoder_block/"
EMBEDDINGS = "token_embedding/embeddings"
HEAD = "token_embedding/reverse_embeddings"
FINAL_NORM = "final_normalization/scale"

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
    lora: Lora | None = None

    def with_lora(self, lora: Lora | None) -> "Spec":
        return dataclasses.replace(self, lora=lora)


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
    def outputs(self) -> tuple[str, ...]:
        return tuple(dim for dim in self.dims if dim not in self.inputs)

    @property
    def is_adapter(self) -> bool:
        return self.name in ("lora_a", "lora_b")


def weights(spec: Spec) -> dict[str, Weight]:
    """Every weight of the decoder, by path."""

    def size(dim: str) -> int:
        return spec.lora.rank if dim == "rank" and spec.lora else getattr(spec, dim)

    return {path: Weight(path, dims, tuple(map(size, dims)), inputs) for path, dims, inputs in _entries(spec)}


def _entries(spec: Spec) -> Iterator[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    yield EMBEDDINGS, ("vocab", "hidden"), ("hidden",)
    if not spec.tied_head:
        yield HEAD, ("hidden", "vocab"), ("hidden",)
    for norm in ("pre_attention_norm", "pre_ffw_norm"):
        yield f"{BLOCK}{norm}/scale", ("hidden",), ()
    for name, (dims, inputs) in _PROJECTIONS.items():
        outputs = tuple(dim for dim in dims if dim not in inputs)
        yield f"{BLOCK}{name}/kernel", dims, inputs
        if spec.attention_bias if name.startswith("attention/") else spec.ffw_bias:
            yield f"{BLOCK}{name}/bias", outputs, ()
        if spec.lora and name.rpartition("/")[2] in spec.lora.targets:
            yield f"{BLOCK}{name}/lora_a", (*inputs, "rank"), inputs
            yield f"{BLOCK}{name}/lora_b", ("rank", *outputs), ("rank",)
    yield FINAL_NORM, ("hidden",), ()


def lora_targets(names: Sequence[str]) -> tuple[str, ...]:
    """The kernels that `names` asks for, in the model's order."""
    for name in names:
        if name not in (*LORA_TARGETS, "all"):
            raise UserError(
                f"The LoRA target '{name}' matches no kernel. {suggest(name, (*LORA_TARGETS, 'all'))}"
            )
    return tuple(target for target in LORA_TARGETS if target in names or "all" in names)
