"""What a step's experts cost in time and memory, and the ways to reach them that are worth pricing."""

import math

from tpu_tune.config.mesh_shape import MeshShape, mesh_text
from tpu_tune.config.settings import Exchange
from tpu_tune.errors import UserError
from tpu_tune.moe.costs import choose_exchange, exchange_seconds, hidden_share
from tpu_tune.ops import costs
from tpu_tune.ops.costs import Price
from tpu_tune.ops.tuning import has_kernels, has_ragged_exchange, hides_exchange
from tpu_tune.planning.cost.workload import RECOMPUTED, Workload
from tpu_tune.sharding.hardware import Slice
from tpu_tune.sharding.mesh import slices_spanned

_CHUNKS = (1, 2, 4)


def exchanges(
    tpu: Slice, mesh: MeshShape, top_k: int, way: Exchange | None, chunks: int | None
) -> list[tuple[Exchange, int]]:
    """Each way and number of chunks that can be a gain, within those that the user gave."""
    kind, devices = tpu.chip.device_kind, mesh["expert"]
    slices = slices_spanned(mesh, tpu.count)["expert"]
    if way == "two_level" and tpu.is_tpu and slices == 1:  # Elsewhere, only the devices themselves can tell.
        spanning = {"expert": devices, "model": tpu.all_devices // devices}
        raise UserError(
            f"--exchange two_level needs an expert axis that runs over more than one slice, and that of "
            f"{mesh_text(mesh)} lies within one. Leave --exchange out, or "
            + (f"give --mesh {mesh_text(spanning)}." if tpu.count > 1 else "take several slices.")
        )
    is_refused = has_kernels(kind) and tpu.is_tpu and not has_ragged_exchange(kind, tpu.devices)
    if way == "all_to_all" and is_refused:
        raise UserError(
            f"The TPU compiler has no ragged all-to-all on {tpu.name}. Leave --exchange out, or give "
            "--exchange gather."
        )
    ways = [way or choose_exchange(kind, tpu.devices, top_k, devices)]
    if not way and slices > 1:
        ways = ["two_level", "gather"] if is_refused else ["two_level", "gather", "all_to_all"]
    return [
        (each, count)
        for each in ways
        for count in ([chunks] if chunks else _CHUNKS if _can_hide(tpu, each, devices, slices) else [1])
    ]


def _can_hide(tpu: Slice, way: Exchange, devices: int, slices: int) -> bool:
    """Gathers and their sums block the chip, and so does most of what crosses between slices."""
    return way == "all_to_all" and devices > 1 and slices == 1 and hides_exchange(tpu.chip.device_kind)


def working_bytes(w: Workload) -> float:
    """What the experts add to one block's backward pass."""
    if not w.experts:
        return 0
    devices, slices, way = w.mesh["expert"], 1, w.exchange
    if way == "two_level":
        slices = w.across["expert"]
        way = choose_exchange(w.tpu.chip.device_kind, w.tpu.devices, w.top_k, devices // slices)
    seen = w.tokens * w.top_k * (devices if way == "gather" else slices)
    banks = w.slices_banks * w.stored.blocks / w.layers
    return w.width * (w.ffw_rows * (3 * w.local_ffw + 2 * w.hidden) + seen * w.hidden + banks)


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
    return seconds / (w.passes * w.blocks_run * price(w).kernels)


def price(w: Workload) -> Price:
    """One block's experts in one pass, and the tokens' way to them and back."""
    if not w.experts:
        return Price()
    devices, again = w.mesh["expert"], RECOMPUTED["ffw"] if w.may_overflow else w.recomputed
    chip, slices, chunks = w.tpu.chip, w.across["expert"], w.exchange_chunks if devices > 1 else 1
    mine, routed = w.experts // devices, [p for p in w.projections if p.routed]

    def grouped(inputs: float, outputs: float) -> float:
        rows = w.tokens * w.top_k / chunks
        return chunks * costs.grouped_seconds(chip, rows, mine, int(inputs), int(outputs), w.width)

    work = sum(
        grouped(p.inputs, p.outputs) * (2 + w.full + (p.name in again))
        + (p.rank and (grouped(p.inputs, p.rank) + grouped(p.rank, p.outputs)) * (3 + (p.name in again) / 2))
        for p in routed
    )
    size = w.tokens * w.hidden * w.width
    links, copies = exchange_seconds(w.tpu, w.exchange, size / chunks, w.top_k, devices, slices)
    links, copies, hidden = links * chunks, copies * chunks, 0.0
    if chunks > 1 and _can_hide(w.tpu, w.exchange, devices, slices):
        forward = sum(grouped(p.inputs, p.outputs) for p in routed)
        hidden = hidden_share(chip, links, size * w.top_k, forward, chunks)
    # There and back in each direction, and there once more if the experts' inputs are needed again.
    times = 2 + 0.5 * (bool(again) or chunks > 1 or any(p.rank or w.full for p in routed))
    # Each chunk has its own gradient of what is trained, and they are added up.
    trained = mine * sum(p.inputs * p.outputs if w.full else p.rank * (p.inputs + p.outputs) for p in routed)
    sums = (chunks > 1) * chunks * trained * w.width / chip.streaming_bandwidth
    traffic = times * links
    return Price(times * copies + sums, work, *[traffic * (1 - hidden), traffic] * 2)
