"""What the cost model knows of a step: sizes, and no arrays."""

import math
from dataclasses import dataclass
from functools import cached_property

from tpu_tune.config.mesh_shape import MeshShape
from tpu_tune.config.settings import Exchange, Recompute
from tpu_tune.model.pipeline import Pipeline
from tpu_tune.moe.costs import buffer_rows, overflow_rounds
from tpu_tune.ops import tuning
from tpu_tune.sharding.hardware import Slice
from tpu_tune.sharding.mesh import GATHERED_AXES, axis_size, row_shards, slices_spanned

RECOMPUTED: dict[str, tuple[str, ...]] = {
    "none": (),
    "projections": (),
    "ffw": ("ffw_gating", "ffw_gating_2"),
    "matmuls": ("query", "key", "value", "attention_output", "ffw_gating", "ffw_gating_2"),
}
RECOMPUTED["full"] = RECOMPUTED["matmuls"]


@dataclass(frozen=True)
class Projection:
    """One of a block's matmuls, on one device."""

    name: str
    inputs: float
    outputs: float
    rank: int
    """Of its adapters, or 0."""
    routed: bool
    """Whether each expert has its own."""


@dataclass(frozen=True)
class Stored:
    """Numbers of parameters on one device, as the layout places them."""

    blocks: float
    tables: float
    """The embeddings and the head."""
    adapters: float
    trained_experts: float
    """The part of what is trained that belongs to experts."""
    gathered: float
    """What one block's weights come to once they are gathered over `fsdp`; 0 if none are split that way."""
    multi_token: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Workload:
    tpu: Slice
    mesh: MeshShape
    stored: Stored
    vocab: int
    layers: int
    """On one device."""
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffw: int
    gated: bool
    post_norms: tuple[str, ...]
    window: int | None
    local_blocks: tuple[bool, ...]
    experts: int
    """0 for a dense model."""
    top_k: int
    lora_rank: int
    """0 for full tuning."""
    lora_targets: tuple[str, ...]
    width: int
    """Bytes of an activation."""
    moment_width: int
    seq_len: int
    batch_size: int
    microbatch_size: int
    recompute: Recompute
    quantize: str | None = None
    matmul: str | None = None
    matmul_tile: int = 0
    exchange: Exchange = "gather"
    exchange_chunks: int = 1
    virtual_stages: int = 1
    pipeline_microbatches: int = 1

    @cached_property
    def pipeline(self) -> Pipeline:
        """Without a stage axis, it is one tick of one stage."""
        return Pipeline(self.mesh["stage"], self.virtual_stages, self.pipeline_microbatches)

    @cached_property
    def laps(self) -> float:
        """How often a device runs each of its blocks in a pass, idle ticks included."""
        return self.pipeline.ticks / self.virtual_stages

    @cached_property
    def is_elaborate(self) -> bool:
        """Whether it uses an option that is only taken for a gain."""
        return self.mesh["stage"] * self.mesh["seq"] * self.exchange_chunks > 1

    @cached_property
    def weight_shards(self) -> int:
        """The devices over which a block's weights are gathered."""
        return axis_size(self.mesh, GATHERED_AXES)

    @cached_property
    def across(self) -> MeshShape:
        """Over how many slices each axis runs."""
        return slices_spanned(self.mesh, self.tpu.count)

    @cached_property
    def recomputed(self) -> tuple[str, ...]:
        """The projections that the backward pass computes again."""
        return RECOMPUTED[self.recompute]

    @cached_property
    def stored_width(self) -> float:
        """Bytes for each of the blocks' parameters."""
        if self.quantize:
            return {"int8": 1, "int4": 0.5}[self.quantize] + 2 / tuning.QUANTIZED_BLOCK
        return 4 if self.full else self.width

    @cached_property
    def is_native(self) -> bool:
        """Whether the matrix unit takes 8-bit operands: see `ops/matmul.py`."""
        longest = max(self.hidden, self.heads * self.head_dim, 0 if self.experts else self.ffw / self.pieces)
        return self.tpu.chip.gain(self.matmul) > 1 and self.matmul_tile >= longest

    @cached_property
    def matmul_gain(self) -> float:
        """Of the blocks' matmuls. The weight gradient, a third of them, sums over a whole pass's tokens."""
        gain = self.tpu.chip.gain(self.matmul) if self.is_native else 1
        is_partly_wide = self.full and self.microbatch_size * self.seq_len > self.matmul_tile
        return 3 / (2 / gain + 1) if is_partly_wide else gain

    @cached_property
    def gathered_width(self) -> float:
        """Bytes for each parameter that travels."""
        if self.matmul:
            return 1 if self.is_native and not self.experts else self.width
        return self.stored_width if self.quantize else self.width

    @cached_property
    def heads_used(self) -> int:
        """How often a pass goes through the vocabulary."""
        return 1 + bool(self.stored.multi_token)

    @cached_property
    def blocks_run(self) -> float:
        """In one pass, each on `tokens`."""
        return self.layers * self.laps + bool(self.stored.multi_token) * self.own_tokens / self.tokens

    @cached_property
    def full(self) -> bool:
        return not self.lora_rank

    @cached_property
    def copied(self) -> float:
        """Parameters of which each step makes a bfloat16 copy.

        A TPU always multiplies in that type, and v7x also wants its own tiling of it.
        """
        if self.quantize:
            return 0
        is_narrowed = (self.full or self.width == 4) and (self.tpu.is_tpu or self.width == 2)
        return self.stored.blocks if is_narrowed or self.tpu.chip.name == "v7x" else 0

    @cached_property
    def local_share(self) -> float:
        """Of the blocks that keep to a window. Stages wait for each other, so the slowest run counts."""
        runs = self.pipeline.runs(len(self.local_blocks))
        return min(sum(self.local_blocks[run.start : run.stop]) / len(run) for run in runs)

    @cached_property
    def passes(self) -> int:
        return self.batch_size // self.microbatch_size

    @cached_property
    def rows(self) -> int:
        """What a block takes at once, on one device."""
        return (
            self.microbatch_size * self.mesh["stage"] // (row_shards(self.mesh) * self.pipeline_microbatches)
        )

    @cached_property
    def tokens(self) -> int:
        return self.rows * self.seq_len // self.mesh["seq"]

    @cached_property
    def own_tokens(self) -> int:
        """On one device, in the whole of a pass."""
        return self.tokens * self.pipeline_microbatches // self.mesh["stage"]

    @cached_property
    def attended_heads(self) -> int:
        """Those whose whole rows a device attends to."""
        return math.ceil(self.local_heads / self.mesh["seq"])

    @cached_property
    def ffw_rows(self) -> int:
        """The rows of the feed-forward's arrays. With experts on other devices, some stay empty."""
        if self.mesh["expert"] == 1 or not self.experts:
            return self.tokens * (self.top_k or 1)
        return buffer_rows(self.tokens, self.experts, self.top_k, self.mesh["expert"])

    @cached_property
    def may_overflow(self) -> bool:
        """Whether the experts have a path for an uneven load. Their results are then never saved."""
        return bool(self.experts) and overflow_rounds(self.experts, self.top_k, self.mesh["expert"]) > 1

    @cached_property
    def slices_banks(self) -> bool:
        """Whether a block's experts are copied out of their stack before a kernel reads them."""
        return bool(self.experts) and bool(
            self.full or self.weight_shards > 1 or self.quantize or self.matmul
        )

    @cached_property
    def local_heads(self) -> int:
        return self._local(self.heads)

    @cached_property
    def local_ffw(self) -> int:
        return self._local(self.ffw)

    @cached_property
    def query_width(self) -> int:
        return self.local_heads * self.head_dim

    @cached_property
    def key_width(self) -> float:
        return max(1, self.kv_heads * self.local_heads / self.heads) * self.head_dim

    @cached_property
    def head_padding(self) -> float:
        """A TPU pads a narrow head to whole lanes."""
        return max(1, tuning.LANES / self.head_dim) if self.tpu.is_tpu else 1

    @cached_property
    def projections(self) -> list[Projection]:
        sizes = {
            "query": (self.hidden, self.query_width),
            "key": (self.hidden, self.key_width),
            "value": (self.hidden, self.key_width),
            "attention_output": (self.query_width, self.hidden),
            "ffw_gating": (self.hidden, self.local_ffw),
            "ffw_gating_2": (self.hidden, self.local_ffw),
            "ffw_linear": (self.local_ffw, self.hidden),
        }
        return [
            Projection(
                name,
                *size,
                self.lora_rank * (name in self.lora_targets),
                bool(self.experts) and "ffw" in name,
            )
            for name, size in sizes.items()
            if self.gated or name != "ffw_gating_2"
        ]

    @cached_property
    def pieces(self) -> int:
        return tuning.ffw_pieces(self.ffw, self.mesh["model"]) if self.tpu.is_tpu and not self.experts else 1

    @cached_property
    def fused_attention(self) -> bool:
        chip = self.tpu.chip
        return (
            tuning.has_kernels(chip.device_kind)
            if self.tpu.is_tpu
            else chip.name == "gpu" and self.width == 2
        )

    @cached_property
    def vocab_shards(self) -> int:
        tokens = self.microbatch_size * self.seq_len // self.mesh["batch"]
        return axis_size(self.mesh, tuning.vocabulary_axes(tokens, self.vocab))

    @cached_property
    def local_vocab(self) -> int:
        return -(-self.vocab // self.vocab_shards)

    @cached_property
    def loss_tokens(self) -> float:
        """The tokens whose logits one device computes, for its part of the vocabulary."""
        return self.own_tokens / self.mesh["model"] * self.vocab_shards

    @cached_property
    def loss_chunk(self) -> float:
        return min(self.loss_tokens, tuning.loss_chunk(self.local_vocab, self.tpu.chip.name))

    @cached_property
    def trained(self) -> float:
        own = self.stored.blocks + self.stored.tables if self.full else self.stored.adapters
        return own + self.stored.multi_token

    def _local(self, size: int) -> int:
        """A dimension that the `model` axis does not divide is computed whole on each of its devices."""
        return size if size % self.mesh["model"] else size // self.mesh["model"]
