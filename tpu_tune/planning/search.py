"""Ranks every mesh, microbatch size and recomputation policy that the user's settings leave open."""

import dataclasses
import math
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tpu_tune.cost.hardware import Slice
from tpu_tune.cost.kernels import Price
from tpu_tune.cost.memory import Memory, memory
from tpu_tune.cost.timing import timing
from tpu_tune.cost.tuning import MATMUL_TILES
from tpu_tune.cost.workload import Stored, Workload
from tpu_tune.errors import UserError
from tpu_tune.model.spec import MTP, Spec, weights
from tpu_tune.model.variables import lay_out, trained_paths
from tpu_tune.ops.quantized import SCALES
from tpu_tune.parsing import MESH_AXES
from tpu_tune.settings import JobSettings, MeshShape, Recompute
from tpu_tune.sharding.mesh import absent_mesh, axis_names, check_mesh_size, row_shards
from tpu_tune.sharding.placement import Layout
from tpu_tune.sharding.rules import read_rules
from tpu_tune.train import defaults
from tpu_tune.train.stored import tuned_spec

Settings = TypeVar("Settings", bound=JobSettings)

SAFE_SHARE = 0.95
"""An estimate that fills more of a device's memory than this is too close to call."""

_WIDTHS = {"float32": 4, "bfloat16": 2}
_TIE = 1.02  # The cost model cannot tell times this close apart, so the smaller memory wins.


@dataclass(frozen=True)
class Candidate(Generic[Settings]):
    settings: Settings
    """With nothing left open."""
    layout: Layout
    workload: Workload
    memory: Memory
    price: Price

    @property
    def fits(self) -> bool:
        return self.memory.peak <= self.workload.tpu.hbm_bytes

    @property
    def is_safe(self) -> bool:
        return self.memory.peak <= SAFE_SHARE * self.workload.tpu.hbm_bytes


def ranked(settings: Settings, spec: Spec, tpu: Slice) -> list[Candidate[Settings]]:
    """Those that safely fit, fastest first, and then the others, smallest first."""
    candidates = list(_candidates(settings, spec, tpu))
    fitting = sorted((c for c in candidates if c.is_safe), key=lambda c: c.price.seconds)
    if fitting:
        tied = [c for c in fitting if c.price.seconds <= _TIE * fitting[0].price.seconds]
        fitting = sorted(tied, key=lambda c: c.memory.peak) + fitting[len(tied) :]
    return fitting + sorted((c for c in candidates if not c.is_safe), key=lambda c: c.memory.peak)


def _candidates(given: Settings, spec: Spec, tpu: Slice) -> Iterator[Candidate[Settings]]:
    given = defaults.with_method(given, spec)
    spec, rules = tuned_spec(spec, given), read_rules(given.layout)
    dtype = defaults.dtype(given.dtype, tpu.chip.name)
    seq_len = given.seq_len or defaults.seq_len(None, spec)
    if given.mesh:
        check_mesh_size(given.mesh, tpu.devices)
    # The batch is what the model learns from, so it is never searched.
    most_shards = math.gcd(tpu.devices, given.batch_size or 0, given.microbatch_size or 0)
    batch = defaults.batch_size(given.batch_size, given.mesh or {"fsdp": most_shards}, given.microbatch_size)
    experts, top_k = (spec.experts.count, spec.experts.top_k) if spec.experts else (0, 0)
    layouts, refusals = [], []
    for mesh in [given.mesh] if given.mesh else _meshes(tpu.devices, most_shards, experts):
        try:
            layouts.append(lay_out(spec, rules, absent_mesh(mesh, "tpu"), dtype, training=True))
        except UserError as error:
            refusals.append(error)
    if rules.name != "default":  # A layout that was asked for is put to use, or else it is refused.
        splitting = [layout for layout in layouts if _splits_weights(layout)]
        layouts = splitting if splitting or refusals else layouts
    if not layouts:
        raise refusals[0]

    for layout in layouts:
        mesh, stored = layout.mesh_shape, _stored(layout, spec)
        for rows in [given.microbatch_size] if given.microbatch_size else _microbatch_sizes(batch, mesh):
            for recompute in [given.recompute] if given.recompute else typing.get_args(Recompute)[1:]:
                chosen: dict[str, Any] = {
                    "mesh": mesh,
                    "seq_len": seq_len,
                    "batch_size": batch,
                    "microbatch_size": rows,
                    "recompute": recompute,
                }
                workload = Workload(
                    tpu=tpu,
                    stored=stored,
                    experts=experts,
                    top_k=top_k,
                    **{name: getattr(spec, name) for name in _SIZES},
                    lora_rank=given.lora_rank or 0,
                    lora_targets=given.lora_targets or (),
                    width=_WIDTHS[dtype],
                    moment_width=_WIDTHS[given.moments],
                    quantize=spec.quantize,
                    matmul=given.matmul,
                    matmul_tile=given.matmul_tile or MATMUL_TILES.get(given.matmul or "", 0),
                    **chosen,
                )
                settings = dataclasses.replace(given, dtype=dtype, **chosen)
                yield Candidate(settings, layout, workload, memory(workload), timing(workload))


_SIZES = (
    "vocab",
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "head_dim",
    "ffw",
    "gated",
    "post_norms",
    "window",
    "local_blocks",
)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _meshes(devices: int, most_row_shards: int, experts: int) -> Iterator[MeshShape]:
    for shards in reversed(_divisors(most_row_shards)):
        for expert in reversed(_divisors(math.gcd(shards, experts or 1))):
            for batch in _divisors(shards // expert):
                sizes = (batch, expert, shards // (batch * expert), devices // shards)
                yield dict(zip(MESH_AXES, sizes, strict=True))


def _microbatch_sizes(batch: int, mesh: MeshShape) -> list[int]:
    return [rows * row_shards(mesh) for rows in reversed(_divisors(batch // row_shards(mesh)))]


def _splits_weights(layout: Layout) -> bool:
    return any(layout.shards(placement) > 1 for placement in layout.placements)


def _stored(layout: Layout, spec: Spec) -> Stored:
    counts = {field.name: 0.0 for field in dataclasses.fields(Stored)}
    table = weights(spec)
    trained_banks = [path for path in trained_paths(spec) if table[path].is_bank]
    fsdp = layout.mesh_shape["fsdp"]
    for placement in layout.placements:
        variable = placement.variable
        count = math.prod(variable.shape) / layout.shards(placement)
        if variable.path.endswith(SCALES):  # They count in the width of their kernel.
            continue
        if variable.path.startswith(MTP):
            counts["multi_token"] += count
            continue
        counts["adapters" if variable.follows else "blocks" if variable.stacked else "tables"] += count
        counts["trained_experts"] += count * (variable.path in trained_banks)
        if variable.stacked and fsdp > 1 and any("fsdp" in axis_names(axes) for axes in placement.axes):
            counts["gathered"] += count * fsdp / spec.layers
    return Stored(**counts)
