"""What the user's settings leave open: meshes, and for each the microbatch, the policy and the schedule."""

import itertools
import math
import typing
from collections.abc import Iterator
from typing import Any

from tpu_tune.config.mesh_shape import MESH_AXES, MeshShape, mesh_text
from tpu_tune.config.parsing import flag
from tpu_tune.config.settings import REQUIRED_AXIS, JobSettings, Recompute
from tpu_tune.errors import UserError
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.pipeline import pipelines
from tpu_tune.ops.tuning import LANES
from tpu_tune.planning.cost import routing
from tpu_tune.sharding.division import divisors
from tpu_tune.sharding.hardware import Slice
from tpu_tune.sharding.mesh import row_shards, slices_spanned

_ENOUGH_TOKENS = 4096
"""A pipeline's microbatch gains nothing from more of them, and its stages would idle for longer."""


def meshes(tpu: Slice, most_row_shards: int, model_config: ModelConfig, seq_len: int) -> Iterator[MeshShape]:
    """Only a TPU's links are known well enough to tell when `stage` or `seq` pays."""
    experts, layers = (
        model_config.experts.count if model_config.experts else 1,
        model_config.layers if tpu.is_tpu else 1,
    )
    for shards in reversed(divisors(most_row_shards)):
        rest = tpu.all_devices // shards
        has_room = tpu.is_tpu and rest <= model_config.heads
        for seq in divisors(math.gcd(rest, math.gcd(seq_len, seq_len // LANES or 1)) if has_room else 1):
            for stage in divisors(math.gcd(shards, layers)):
                for expert in reversed(divisors(math.gcd(shards // stage, experts))):
                    for batch in divisors(shards // (stage * expert)):
                        sizes = (batch, expert, stage, shards // (batch * expert * stage), seq, rest // seq)
                        yield dict(zip(MESH_AXES, sizes, strict=True))


def without_effect(given: JobSettings, mesh: MeshShape) -> list[str]:
    """The settings that are given for an axis which `mesh` lacks."""
    return [name for name, axis in REQUIRED_AXIS.items() if getattr(given, name) and mesh[axis] == 1]


def check_mesh(given: JobSettings, mesh: MeshShape, tpu: Slice, seq_len: int) -> None:
    if idle := without_effect(given, mesh):
        raise UserError(
            f"{flag(idle[0])} has no effect on the mesh {mesh_text(mesh)}. Drop it, or give a mesh with the "
            f"axis {REQUIRED_AXIS[idle[0]]}."
        )
    if seq_len % mesh["seq"]:
        raise UserError(
            f"The mesh axis seq={mesh['seq']} does not divide rows of {seq_len} tokens. Use --seq-len "
            f"{math.ceil(seq_len / mesh['seq']) * mesh['seq']}."
        )
    if mesh["stage"] > 1 and given.recompute == "none":
        raise UserError(
            "With --recompute none, a pipeline would keep a copy of its weights for each tick. Use "
            "--recompute projections."
        )
    slices_spanned(mesh, tpu.count)


def on_mesh(
    given: JobSettings, mesh: MeshShape, tpu: Slice, model_config: ModelConfig, batch: int
) -> list[dict[str, Any]]:
    """Each choice, as settings."""
    policies = [given.recompute] if given.recompute else typing.get_args(Recompute)[1:]
    exchanges: list[dict[str, Any]] = [{}]
    if model_config.experts and mesh["expert"] > 1:
        ways = routing.exchanges(tpu, mesh, model_config.experts.top_k, given.exchange, given.exchange_chunks)
        exchanges = [{"exchange": way, "exchange_chunks": chunks} for way, chunks in ways]
    return [
        {**passes, "recompute": recompute, **exchange}
        for passes, recompute, exchange in itertools.product(
            _passes(given, mesh, model_config.layers, batch), policies, exchanges
        )
    ]


def _passes(given: JobSettings, mesh: MeshShape, layers: int, batch: int) -> list[dict[str, int]]:
    shards = row_shards(mesh)
    sizes = [given.microbatch_size // shards] if given.microbatch_size else divisors(batch // shards)[::-1]
    if mesh["seq"] > 1 and not (given.mesh or given.pipeline_microbatches):
        sizes = sizes[-1:]  # With several rows on a device, splitting the rows is better than cutting each.
    if mesh["stage"] == 1:
        return [{"microbatch_size": rows * shards} for rows in sizes]
    found = []
    for rows in sizes:
        if rows != sizes[0] and rows * mesh["stage"] % (given.pipeline_microbatches or 1):
            continue
        for p in pipelines(layers, mesh["stage"], rows, given.virtual_stages, given.pipeline_microbatches):
            each = rows * p.stages // p.microbatches
            if each == 1 or given.pipeline_microbatches or each * (given.seq_len or 0) <= _ENOUGH_TOKENS:
                schedule = {"virtual_stages": p.repeats, "pipeline_microbatches": p.microbatches}
                found.append({"microbatch_size": rows * shards, **schedule})
    return found
