"""The terms in which a mixer or an MLP states its cost. `planning/cost/` adds them up to a step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tpu_tune.config.settings import Exchange, Recompute
from tpu_tune.model.execution import is_saved
from tpu_tune.model.lora import Lora
from tpu_tune.model.weight import SPLIT_WHILE_USED, Weight
from tpu_tune.ops.costs import Price
from tpu_tune.sharding.hardware import Slice


@dataclass(frozen=True)
class Matmul:
    """A projection, on one device."""

    inputs: float
    outputs: float
    rank: int
    """Of its adapters, or 0."""
    is_recomputed: bool
    rows: float
    experts: int = 0
    """How many matrices the device has, if each expert has its own. A kernel's price then covers them."""

    @property
    def parameters(self) -> float:
        return self.inputs * self.outputs * (self.experts or 1)


@dataclass(frozen=True, kw_only=True)
class SublayerCost:
    """On one device, for one microbatch, forward and backward."""

    matmuls: tuple[Matmul, ...]
    saved_bytes: Mapping[str, float]
    """By the names in `SAVED_ACTIVATIONS`. Any other name is saved only without gradient checkpointing."""
    working_bytes: float = 0.0
    """What its backward pass holds for a moment."""
    streamed_bytes: float = 0.0
    """Its traffic to HBM outside the shadow of a matmul."""
    kernels: Price = field(default_factory=Price)
    """Fused kernels, and the exchanges between them."""
    collective_seconds: float = 0.0
    """Collectives of its own that block the chip."""
    pieces: int = 1
    """In how many parts its weights are gathered and used."""
    copies_weights: bool = False
    """Whether its weights are copied out of their stack before a kernel reads them."""


@dataclass(frozen=True, kw_only=True)
class DeviceShare:
    """What one device is given of a layer's work on a microbatch."""

    tpu: Slice
    model_axis: int
    seq_axis: int
    expert_axis: int
    expert_slices: int
    """Over how many slices the `expert` axis runs."""
    hidden: int
    rows: int
    seq_len: int
    itemsize: int
    """Bytes of one value of an activation."""
    recompute: Recompute
    lora: Lora | None
    reads_stacks_in_place: bool
    """Whether the weights are frozen, in full precision and not gathered."""
    exchange: Exchange
    exchange_chunks: int

    @property
    def tokens(self) -> int:
        return self.rows * self.seq_len // self.seq_axis

    def recomputes(self, activation: str) -> bool:
        return not is_saved(self.recompute, activation)

    @property
    def streaming_passes(self) -> float:
        """Recomputing a layer streams a quarter more of its activations."""
        return 1.25 if self.recomputes("qkv") else 1

    def local(self, size: int) -> int:
        """A dimension that the `model` axis does not divide is computed whole on each of its devices."""
        return size if size % self.model_axis else size // self.model_axis

    def matmul(self, kernel: Weight, saved_as: str | None, **local_sizes: float) -> Matmul:
        """`saved_as` names its result, if the backward pass needs that. `local_sizes` are the dimensions that
        a device has another part of than `local` gives."""
        sizes = {
            dim: self.local(size) if SPLIT_WHILE_USED.get(dim) == "model" else size
            for dim, size in kernel.sizes.items()
        } | local_sizes
        return Matmul(
            inputs=math.prod(sizes[dim] for dim in kernel.inputs),
            outputs=math.prod(sizes[dim] for dim in kernel.outputs),
            rank=self.lora.rank if self.lora and self.lora.adapts(kernel) else 0,
            is_recomputed=saved_as is not None and self.recomputes(saved_as),
            rows=self.tokens,
        )
