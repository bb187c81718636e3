"""The collectives of one pass, apart from the experts' exchange, and how much of them compute hides."""

import math

from tpu_tune.ops import costs
from tpu_tune.ops.costs import Price
from tpu_tune.ops.tuning import hides_gathers
from tpu_tune.planning.cost.workload import Workload
from tpu_tune.sharding.mesh import GATHERED_AXES, WEIGHT_AXES, axis_size


def price(w: Workload, cover: float) -> Price:
    """`cover` is the time of the matmuls that collectives can run under."""
    if math.isinf(w.tpu.chip.link_bandwidth):
        return Price()
    calls = w.layers * w.laps
    gathers = w.stored.gathered and 2 * calls * _ring(
        w, w.stored.gathered * w.gathered_width / w.width, GATHERED_AXES
    )
    blocking = calls * (_tensor_seconds(w) + _sequence_seconds(w)) + _stage_seconds(w) + _head_seconds(w)
    gradients = _gradient_seconds(w)
    hidden = gathers if hides_gathers(w.tpu.chip.device_kind) else 0
    if w.tpu.chip.name == "v7x":  # It hands reductions to its sparse cores as well.
        hidden += gradients
    # The first piece's weights have nothing to run under.
    hidden = min(hidden - gathers / (8 * w.pieces) * bool(hidden), cover)
    traffic = blocking + gathers + gradients
    return Price(waiting=traffic - hidden, traffic=traffic)


def _ring(w: Workload, count: float, axes: tuple[str, ...]) -> float:
    slices = axis_size(w.across, axes) if w.tpu.count > 1 else 1
    return costs.ring_seconds(w.tpu, count * w.width, axis_size(w.mesh, axes), slices)


def _tensor_seconds(w: Workload) -> float:
    """Each half of a block gathers its input over `model` and scatters its output, in both directions."""
    return (11 + ("query" in w.recomputed)) * _ring(w, w.tokens * w.hidden, ("model",))


def _sequence_seconds(w: Workload) -> float:
    """Attention's inputs and output change hands forward, backward, and once more to be recomputed."""
    if (devices := w.mesh["seq"]) == 1:
        return 0
    keys = max(w.key_width, devices * w.head_dim) if w.local_heads % devices == 0 else w.query_width
    return 3 * costs.all_to_all_seconds(w.tpu, 2 * w.tokens * (w.query_width + keys) * w.width, devices)


def _stage_seconds(w: Workload) -> float:
    if w.mesh["stage"] == 1:
        return 0
    count = w.tokens * w.hidden / w.mesh["model"]
    send = costs.network_seconds if w.across["stage"] > 1 else costs.permute_seconds
    ends = 2 * _ring(w, w.pipeline_microbatches * count, ("stage",))
    return 2 * (w.pipeline.ticks * send(w.tpu, count * w.width) + ends)


def _head_seconds(w: Workload) -> float:
    if w.vocab_shards > w.mesh["model"]:
        return 2 * _ring(w, w.loss_tokens * w.hidden, (*WEIGHT_AXES, "model"))
    table = _ring(w, w.local_vocab * w.hidden, WEIGHT_AXES) * (1 + 2 * w.full)
    return table + 2 * _ring(w, w.loss_tokens * w.hidden, ("model",))


def _gradient_seconds(w: Workload) -> float:
    """A pipeline sums over `batch` once, and over the other axes in every tick."""
    replicas: tuple[str, ...] = () if w.stored.gathered else GATHERED_AXES
    dense, seconds = w.trained - w.stored.trained_experts, 0.0
    if w.mesh["stage"] > 1:  # The sums over `batch` are of float32 totals.
        seconds = 2 * _ring(w, w.trained * 4 / w.width, ("batch",))
    else:
        replicas = ("batch", *replicas)
    each = 2 * (_ring(w, w.stored.trained_experts, replicas) + _ring(w, dense, (*replicas, "expert")))
    if w.stored.gathered:  # The compiler turns some of these reduce-scatters into all-reduces.
        own = (w.stored.blocks if w.full else w.stored.adapters) + w.stored.multi_token
        each += 1.5 * _ring(w, own * w.weight_shards, GATHERED_AXES)
    return seconds + w.laps * each
