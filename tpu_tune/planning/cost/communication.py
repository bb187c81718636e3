"""The collectives of a microbatch, apart from the experts' exchange, and how much of them compute hides."""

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
    calls = w.layers * w.runs_per_layer
    gathers = 0.0
    if w.parameters.gathered:
        gathers = (
            2 * calls * _ring(w, w.parameters.gathered * w.gathered_itemsize / w.itemsize, GATHERED_AXES)
        )
    in_a_layer = _tensor_parallel_seconds(w) + w.per_layer(lambda part: part.collective_seconds)
    blocking = calls * in_a_layer + _pipeline_seconds(w) + _head_seconds(w)
    gradients = _gradient_seconds(w)
    hidden = gathers if hides_gathers(w.tpu.chip.device_kind) else 0
    if w.tpu.chip.name == "v7x":  # It hands reductions to its sparse cores as well.
        hidden += gradients
    if hidden:  # The first piece's weights have nothing to run under.
        hidden = min(hidden - gathers / (8 * w.pieces), cover)
    traffic = blocking + gathers + gradients
    return Price(waiting=traffic - hidden, traffic=traffic)


def _ring(w: Workload, count: float, axes: tuple[str, ...]) -> float:
    slices = axis_size(w.slices_spanned, axes) if w.tpu.count > 1 else 1
    return costs.ring_seconds(w.tpu, count * w.itemsize, axis_size(w.mesh, axes), slices)


def _tensor_parallel_seconds(w: Workload) -> float:
    """The mixer and the MLP gather their input over `model` and scatter their output, in both directions."""
    return (12 if w.device.recomputes("qkv") else 11) * _ring(w, w.tokens * w.model.hidden, ("model",))


def _pipeline_seconds(w: Workload) -> float:
    if w.mesh["stage"] == 1:
        return 0
    count = w.tokens * w.model.hidden / w.mesh["model"]
    send = costs.network_seconds if w.slices_spanned["stage"] > 1 else costs.permute_seconds
    ends = 2 * _ring(w, w.pipeline_microbatches * count, ("stage",))
    return 2 * (w.pipeline.ticks * send(w.tpu, count * w.itemsize) + ends)


def _head_seconds(w: Workload) -> float:
    if w.vocab_shards > w.mesh["model"]:
        return 2 * _ring(w, w.loss_tokens * w.model.hidden, (*WEIGHT_AXES, "model"))
    table = _ring(w, w.local_vocab * w.model.hidden, WEIGHT_AXES) * (3 if w.trains_head else 1)
    return table + 2 * _ring(w, w.loss_tokens * w.model.hidden, ("model",))


def _gradient_seconds(w: Workload) -> float:
    """A pipeline sums over `batch` once, and over the other axes in every tick."""
    replicas: tuple[str, ...] = () if w.parameters.gathered else GATHERED_AXES
    dense, seconds = w.trained - w.parameters.trained_experts, 0.0
    if w.mesh["stage"] > 1:  # The sums over `batch` are of float32 totals.
        seconds = 2 * _ring(w, w.trained * 4 / w.itemsize, ("batch",))
    else:
        replicas = ("batch", *replicas)
    each = 2 * (_ring(w, w.parameters.trained_experts, replicas) + _ring(w, dense, (*replicas, "expert")))
    if w.parameters.gathered:  # The compiler turns some of these reduce-scatters into all-reduces.
        own = w.trained_in_layers + w.parameters.multi_token
        each += 1.5 * _ring(w, own * w.weight_shards, GATHERED_AXES)
    return seconds + w.runs_per_layer * each
