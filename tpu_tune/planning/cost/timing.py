"""The time of a step, from its sizes. The constants are fitted to the compiler: see docs/planning.md."""

import math

from tpu_tune.ops import costs, tuning
from tpu_tune.ops.costs import Price
from tpu_tune.planning.cost import communication, routing
from tpu_tune.planning.cost.workload import Workload

_MATMUL_SLOWDOWN = 1.08
"""Of a step's matmuls, with what is fused into them, against one large product."""

_BLOCK_SECONDS = 1.3e-4
"""What starting one block's operations costs, however small they are."""

_COVER = 0.8
"""The share of the blocks' matmuls that collectives can run under."""

_WIDENING_TRIPS, _ROUNDING_TRIPS, _NATIVE_TRIPS = 1.7, 2.5, 0.7
"""Trips to HBM of a kernel that is widened, of an array that is rounded, and of an activation that goes
straight on to an 8-bit matmul."""


def timing(w: Workload) -> Price:
    chip = w.tpu.chip
    compute = matmul_seconds(w) * _MATMUL_SLOWDOWN / chip.matmul_share
    compute += _streamed_bytes(w) / chip.streaming_bandwidth
    compute += w.passes * w.blocks_run * _BLOCK_SECONDS
    block = Price(kernels=_attention_seconds(w)) + routing.price(w)
    cover = _COVER * w.layers * w.laps * _block_matmul_seconds(w) / chip.matmul_share
    return Price(compute) + (block * w.blocks_run + communication.price(w, cover)) * w.passes


def matmul_seconds(w: Workload) -> float:
    """The step's matmuls at the chip's peak rate, apart from attention's."""
    head = _matmul_seconds(w, w.loss_tokens, w.hidden, w.local_vocab) * (3 if w.full else 2)
    return w.passes * (w.blocks_run * _block_matmul_seconds(w) / w.matmul_gain + w.heads_used * head)


def _block_matmul_seconds(w: Workload) -> float:
    again: tuple[str, ...] = w.recomputed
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
    again = w.recomputed
    attention = (w.query_width + w.key_width) * w.head_padding
    widths = (10 * w.hidden * (1 + 1 / w.mesh["model"]) / 2 + 11 * attention) * (
        1.25 if "query" in again else 1
    )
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
    one_pass = w.laps * _rounding_bytes(w) + w.blocks_run * w.tokens * (widths * w.width + scores)
    one_pass += 1.1 * slices * w.laps * w.stored.blocks * min(w.width, w.stored_width)
    one_pass += 8 * (w.laps - 1) * (w.stored.blocks if w.full else w.stored.adapters)  # Gradients add up.
    one_pass += 3.2 * w.heads_used * w.loss_tokens * w.local_vocab
    state = 6 * w.copied + w.trained * (16 + 4 * w.moment_width + 12 * (w.passes - 1))
    return w.passes * one_pass + state


def _rounding_bytes(w: Workload) -> float:
    """Of one pass: widening quantized kernels, and finding and applying the scales of 8-bit matmuls."""
    uses = 2 + ("query" in w.recomputed)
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
    heads, again = w.rows * w.attended_heads, w.recompute == "full"
    if not w.fused_attention:  # Two matmuls forward and four backward, and the scores again unless kept.
        matmuls = 6 + (w.recompute != "none") + again
        return matmuls * heads * _matmul_seconds(w, w.seq_len, w.seq_len, w.head_dim)
    block = tuning.splash_block(w.seq_len)
    matmuls = sum(costs.SPLASH_MATMULS.values()) + again * costs.SPLASH_MATMULS["fwd"]

    def within(window: int | None) -> float:
        reach = math.ceil((window or w.seq_len) / block) + 1
        return costs.splash_seconds(w.tpu.chip, matmuls, heads, w.seq_len, w.head_dim, block, reach)

    share = w.local_share if w.window else 0
    return share * within(w.window) + (1 - share) * within(None)
