"""The time of a step, from its sizes. The constants are fitted to the compiler: see docs/planning.md."""

import math

from tpu_tune.cost import kernels, tuning
from tpu_tune.cost.experts import exchange_seconds
from tpu_tune.cost.kernels import Price
from tpu_tune.cost.workload import Workload

_MATMUL_SLOWDOWN = 1.08
"""Of a step's matmuls, with what is fused into them, against one large product."""

_BLOCK_SECONDS = 1.3e-4
"""What starting one block's operations costs, however small they are."""

_COVER = 0.8
"""The share of the blocks' matmuls that collectives can run under."""

_WIDENING_TRIPS, _ROUNDING_TRIPS, _NATIVE_TRIPS = 1.7, 2.5, 0.7
"""Trips to HBM of a kernel that is widened, of an array that is rounded, and of an activation that goes
straight on to an 8-bit matmul."""

_RECOMPUTED = {
    "none": (),
    "projections": (),
    "ffw": ("ffw_gating", "ffw_gating_2"),
    "matmuls": ("query", "key", "value", "attention_output", "ffw_gating", "ffw_gating_2"),
}
_RECOMPUTED["full"] = _RECOMPUTED["matmuls"]


def timing(w: Workload) -> Price:
    chip = w.tpu.chip
    compute = matmul_seconds(w) * _MATMUL_SLOWDOWN / chip.matmul_share
    compute += _streamed_bytes(w) / chip.streaming_bandwidth
    compute += w.passes * w.blocks_run * _BLOCK_SECONDS
    block = Price(kernels=_attention_seconds(w)) + _routing(w)
    return Price(compute) + (block * w.blocks_run + _communication(w)) * w.passes


def move_cost(w: Workload) -> float:
    """The time to move every expert, over that of the experts' work in one step."""
    if not w.experts:
        return math.inf
    chip, devices = w.tpu.chip, w.mesh["expert"]
    size = w.stored.blocks * w.stored_width * (not w.full) + w.stored.trained_experts * (
        4 + 2 * w.moment_width
    )
    # Each device's experts go once round the ring, and are looked through at every stop.
    seconds = devices * size * (1 / chip.link_bandwidth + 3 / chip.streaming_bandwidth)
    return seconds / (w.passes * w.layers * _routing(w).kernels)


def _routing(w: Workload) -> Price:
    """One block's experts in one pass, and the tokens' way to them and back."""
    if not w.experts:
        return Price()
    devices, again = w.mesh["expert"], _RECOMPUTED["ffw" if w.may_overflow else w.recompute]

    def grouped(inputs: float, outputs: float) -> float:
        return kernels.grouped_seconds(
            w.tpu.chip, w.tokens * w.top_k, w.experts // devices, int(inputs), int(outputs), w.width
        )

    work = sum(
        grouped(p.inputs, p.outputs) * (2 + w.full + (p.name in again))
        + (p.rank and (grouped(p.inputs, p.rank) + grouped(p.rank, p.outputs)) * (3 + (p.name in again) / 2))
        for p in w.projections
        if p.routed
    )
    links, copies = exchange_seconds(w.tpu, w.exchange, w.tokens * w.hidden * w.width, w.top_k, devices)
    # There and back in each direction, and there once more if the experts' inputs are needed again.
    times = 2 + 0.5 * (bool(again) or any(p.routed and (p.rank or w.full) for p in w.projections))
    return Price(times * copies, work, times * links, times * links)


def matmul_seconds(w: Workload) -> float:
    """The step's matmuls at the chip's peak rate, apart from attention's."""
    head = _matmul_seconds(w, w.loss_tokens, w.hidden, w.local_vocab) * (3 if w.full else 2)
    return w.passes * (w.blocks_run * _block_matmul_seconds(w) / w.matmul_gain + w.heads_used * head)


def _block_matmul_seconds(w: Workload) -> float:
    again: tuple[str, ...] = _RECOMPUTED[w.recompute]
    if (
        "query" in again and "ffw" in w.post_norms
    ):  # Without that norm, nothing needs the last matmul's result.
        again += ("ffw_linear",)
    return sum(
        _matmul_seconds(w, w.tokens, p.inputs, p.outputs) * (2 + w.full + (p.name in again))
        for p in w.projections
        if not p.routed
    )


def _matmul_seconds(w: Workload, tokens: float, inputs: float, outputs: float) -> float:
    """Sizes are padded to the matrix unit, and with few tokens it waits for the weights."""
    chip = w.tpu.chip
    padded = chip.padded(inputs) * chip.padded(outputs)
    return max(2 * tokens * padded / chip.flops, inputs * outputs * w.width / chip.hbm_bandwidth)


def _streamed_bytes(w: Workload) -> float:
    """HBM traffic outside the shadow of a matmul. Each factor counts the trips that a kind of array makes."""
    again = _RECOMPUTED[w.recompute]
    attention = (w.query_width + w.key_width) * w.head_padding
    widths = (10 * w.hidden + 11 * attention) * (1.25 if "query" in again else 1)
    in_vector_memory = w.pieces > 1 and w.tokens * w.local_ffw * w.width / w.pieces <= 2**25
    ffw_trips = 0.35 if in_vector_memory else 1.4
    ffw_trips *= (3 if w.recompute == "none" else 1) * (1 + w.full / 2)
    rows_a_token = w.ffw_rows / w.tokens
    # Nothing fuses into a kernel, so the experts' activation and the sum of their gradients stand alone.
    widths += rows_a_token * (12 * w.local_ffw + 3 * w.hidden) if w.experts else ffw_trips * w.local_ffw
    for p in w.projections:
        trips = 2.5 * bool(p.rank) * (1 + (p.name in again) / 3)
        widths += trips * (p.inputs + p.outputs) * (rows_a_token if p.routed else 1)
    scores = 0 if w.fused_attention else 11 * w.seq_len * w.local_heads
    # Weights that are gathered are first sliced from their stack, and then into pieces.
    slices = bool(w.stored.gathered or w.slices_banks) * (1 + (w.pieces > 1)) + 2 * w.full
    one_pass = _rounding_bytes(w) + w.blocks_run * w.tokens * (widths * w.width + scores)
    one_pass += 1.1 * slices * w.stored.blocks * min(w.width, w.stored_width)
    one_pass += 3.2 * w.heads_used * w.loss_tokens * w.local_vocab
    state = 6 * w.copied + w.trained * (16 + 4 * w.moment_width + 12 * (w.passes - 1))
    return w.passes * one_pass + state


def _rounding_bytes(w: Workload) -> float:
    """Of one pass: widening quantized kernels, and finding and applying the scales of 8-bit matmuls."""
    uses = 2 + ("query" in _RECOMPUTED[w.recompute])
    widened = w.stored.blocks if w.matmul else w.layers * w.stored.gathered or w.stored.blocks
    moved = bool(w.quantize) * _WIDENING_TRIPS * uses * widened * w.width
    if w.matmul:
        activations = sum(
            (w.ffw_rows if p.routed else w.tokens) * (p.inputs + p.outputs) for p in w.projections
        )
        trips = _NATIVE_TRIPS if w.is_native else _ROUNDING_TRIPS
        moved += w.width * (
            _ROUNDING_TRIPS * uses * w.stored.blocks + trips * (1 + w.full) * w.layers * activations
        )
    return moved


def _attention_seconds(w: Workload) -> float:
    heads, again = w.rows * w.local_heads, w.recompute == "full"
    if not w.fused_attention:  # Two matmuls forward and four backward, and the scores again unless kept.
        matmuls = 6 + (w.recompute != "none") + again
        return matmuls * heads * _matmul_seconds(w, w.seq_len, w.seq_len, w.head_dim)
    block = tuning.splash_block(w.seq_len)
    matmuls = sum(kernels.SPLASH_MATMULS.values()) + again * kernels.SPLASH_MATMULS["fwd"]

    def within(window: int | None) -> float:
        reach = math.ceil((window or w.seq_len) / block) + 1
        return kernels.splash_seconds(w.tpu.chip, matmuls, heads, w.seq_len, w.head_dim, block, reach)

    return w.local_share * within(w.window) + (1 - w.local_share) * within(None)


def _communication(w: Workload) -> Price:
    """Of one pass."""
    if math.isinf(w.tpu.chip.link_bandwidth):
        return Price()
    batch, fsdp, model = (w.mesh[axis] for axis in ("batch", "fsdp", "model"))

    def ring(count: float, group: int) -> float:
        return kernels.ring_seconds(w.tpu, count * w.width, group)

    gathers = (
        2 * w.layers * ring(w.stored.gathered * w.gathered_width / w.width, fsdp) if w.stored.gathered else 0
    )
    # Two sums over `model` forward, and one backward for each of the five projections that widen.
    sums = 7 - bool(w.experts) + ("query" in _RECOMPUTED[w.recompute])
    blocking = w.layers * sums * 2 * ring(w.tokens * w.hidden, model)
    blocking += 2 * ring(w.loss_tokens * w.hidden, w.vocab_shards)
    if w.vocab_shards < fsdp * model:
        blocking += ring(w.local_vocab * w.hidden, fsdp) * (1 + 2 * w.full)
    replicas = batch if w.stored.gathered else batch * fsdp
    gradients = 2 * ring(w.stored.trained_experts, replicas)
    gradients += 2 * ring(w.trained - w.stored.trained_experts, replicas * w.mesh["expert"])
    if w.stored.gathered:  # The compiler turns some of these reduce-scatters into all-reduces.
        gradients += 1.5 * ring(
            ((w.stored.blocks if w.full else w.stored.adapters) + w.stored.multi_token) * fsdp, fsdp
        )
    # v2 and v3 hide nothing, and v7x hands reductions to its sparse cores as well.
    hidden = {"v2": 0, "v3": 0, "v7x": gathers + gradients}.get(w.tpu.chip.name, gathers)
    # The first piece's weights have nothing to run under.
    hidden = min(
        hidden - gathers / (8 * w.pieces) * bool(hidden),
        _COVER * w.layers * _block_matmul_seconds(w) / w.tpu.chip.matmul_share,
    )
    traffic = blocking + gathers + gradients
    return Price(waiting=traffic - hidden, traffic=traffic)
