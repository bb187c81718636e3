"""A plan, as people and programs read it."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tune.cost.hardware import GIB
from tpu_tune.cost.timing import matmul_seconds
from tpu_tune.display import ShownAsTable, Table, duration
from tpu_tune.parsing import as_flags, flag_value
from tpu_tune.planning.checking import Option
from tpu_tune.settings import MeshShape, PlanSettings, TrainSettings

_SHOWN = 8
_HEADER = (
    "Mesh",
    "Microbatch",
    "Recompute",
    "Fits",
    "Peak GiB",
    "Weights",
    "Optimizer",
    "Activations",
    "Step s",
    "Tokens/s",
    "Bound by",
    "Figures",
)


@dataclass(frozen=True, repr=False)
class Plan(ShownAsTable):
    """The best way to run a job, or the smallest if none fits. `to_dict` has the other candidates too."""

    tpu: str
    fits: bool
    mesh: MeshShape
    peak_hbm_gib: float
    step_seconds: float
    tokens_per_second: float
    compiled: bool
    """Whether these figures come from the compiler, and not from the cost model."""
    command: str | None
    steps: int | None
    run_seconds: float | None
    advice: Sequence[str]
    notes: Sequence[str]
    candidates: Sequence[dict[str, Any]]
    _title: str

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if not name.startswith("_")}

    def table(self) -> Table:
        rows = [
            (
                flag_value(c["mesh"]),
                str(c["microbatch_size"]),
                c["recompute"],
                "yes" if c["fits"] else "no",
                *(f"{c[name + '_gib']:.2f}" for name in ("peak_hbm", "weights", "optimizer", "activations")),
                f"{c['step_seconds']:.3g}",
                f"{c['tokens_per_second']:,.0f}",
                c["bound_by"],
                "compiled" if c["compiled"] else "cost model",
            )
            for c in self.candidates
        ]
        lines = [*self.notes]
        if self.run_seconds and self.fits:
            lines.append(f"The run's {self.steps:,} steps would take {duration(self.run_seconds)}.")
        lines += (
            ["To run it:", self.command]
            if self.command
            else [f"This does not fit on {self.tpu}.", *self.advice]
        )
        return Table(self._title, _HEADER, rows, lines)


def make_plan(
    given: PlanSettings,
    options: Sequence[Option],
    steps: int | None,
    advice: Sequence[str],
    notes: Sequence[str],
) -> Plan:
    rows = [_row(option) for index, option in enumerate(options) if index < _SHOWN or option.compiled]
    best, taken, tpu = rows[0], options[0].candidate.settings, options[0].candidate.workload.tpu
    method = "full tuning" if taken.method == "full" else f"LoRA rank {taken.lora_rank}"
    method += f" on {taken.quantize}" * bool(options[0].candidate.workload.quantize)
    method += f", {taken.matmul} matmuls" * bool(taken.matmul)
    return Plan(
        tpu=tpu.name,
        **{
            name: best[name]
            for name in ("fits", "mesh", "peak_hbm_gib", "step_seconds", "tokens_per_second", "compiled")
        },
        command=_command(given, taken) if best["fits"] else None,
        steps=steps,
        run_seconds=steps and steps * best["step_seconds"],
        advice=list(advice),
        notes=["Memory is for one device. Times are estimates for full rows; nothing ran on a TPU.", *notes],
        candidates=rows,
        _title=(
            f"{given.model} on {tpu.name} ({tpu.chip.hbm_gib} GiB a device): {method}, {taken.dtype}, "
            f"{taken.batch_size} rows of {taken.seq_len} tokens"
        ),
    )


def _row(option: Option) -> dict[str, Any]:
    settings, memory, price = option.candidate.settings, option.candidate.memory, option.price
    matmuls = min(matmul_seconds(option.candidate.workload), price.compute)
    parts = {
        "matmuls": matmuls,
        "memory traffic": price.compute - matmuls,
        "attention and experts" if option.candidate.workload.experts else "attention": price.kernels,
        "communication": price.waiting,
    }
    largest = max(parts, key=lambda name: parts[name])
    return {
        "mesh": settings.mesh,
        "microbatch_size": settings.microbatch_size,
        "recompute": settings.recompute,
        "fits": option.fits,
        "compiled": option.compiled,
        "peak_hbm_gib": option.peak_bytes / GIB,
        "weights_gib": memory.weights / GIB,
        "optimizer_gib": memory.optimizer / GIB,
        "activations_gib": max(0, option.peak_bytes - memory.weights - memory.optimizer) / GIB,
        "step_seconds": price.seconds,
        "tokens_per_second": settings.batch_size * settings.seq_len / price.seconds,
        "bound_by": f"{largest} ({parts[largest] / price.seconds:.0%})",
    }


def _command(given: PlanSettings, taken: PlanSettings) -> str:
    """`train` with what the user set and what the plan chose."""
    chosen = ("seq_len", "batch_size", "mesh", "microbatch_size", "recompute")
    values = {
        field.name: getattr(given, field.name)
        for field in dataclasses.fields(TrainSettings)
        if getattr(given, field.name) != field.default
    }
    values |= {name: getattr(taken, name) for name in chosen}
    values |= {"data": given.data or "DATA", "output": given.output or "runs/tuned", "device": "tpu"}
    values.pop("simulate", None)
    return shlex.join(["tpu-tune", "train", *as_flags(values)])
