"""A plan, as people and programs read it."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tune.cost.timing import matmul_seconds
from tpu_tune.display import ShownAsTable, Table, duration
from tpu_tune.parsing import OF_AN_AXIS, as_flags, flag_value
from tpu_tune.planning.checking import Option
from tpu_tune.planning.search import Candidate
from tpu_tune.settings import MeshShape, PlanSettings, TrainSettings
from tpu_tune.sharding.hardware import GIB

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
    "Idle",
    "Hidden",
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
    idle_share: float
    """Of a pipeline's ticks."""
    hidden_share: float | None
    """Of all collectives' time, what runs under compute. None if there are none."""
    compiled: bool
    """Whether these figures come from the compiler, and not from the cost model."""
    lowered: bool
    """Whether the step lowered for the TPU. Where the compiler is missing, that is the only check."""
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
                " ".join([str(c["microbatch_size"]), *_parts(c)]),
                c["recompute"],
                "yes" if c["fits"] else "no",
                *(f"{c[name + '_gib']:.2f}" for name in ("peak_hbm", "weights", "optimizer", "activations")),
                f"{c['step_seconds']:.3g}",
                f"{c['tokens_per_second']:,.0f}",
                *(
                    f"{c[name]:.0%}" if c[name] is not None else "-"
                    for name in ("idle_share", "hidden_share")
                ),
                c["bound_by"],
                "compiled" if c["compiled"] else "cost model",
            )
            for c in self.candidates
        ]
        lines = [*self.notes]
        if self.run_seconds and self.fits:
            lines.append(
                f"The run's {self.steps:,} steps would take {duration(self.run_seconds)}, after compiling."
            )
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
        lowered=options[0].lowered or options[0].compiled,
        idle_share=best["idle_share"],
        hidden_share=best["hidden_share"],
        command=_command(given, options[0].candidate) if best["fits"] else None,
        steps=steps,
        run_seconds=steps and steps * best["step_seconds"],
        advice=list(advice),
        notes=[
            "Memory is for one device. Times are estimates for full rows; nothing ran on a TPU.",
            *_overlap_notes(options[0]),
            *notes,
        ],
        candidates=rows,
        _title=(
            f"{given.model} on {tpu.label} ({tpu.chip.hbm_gib} GiB a device): {method}, {taken.dtype}, "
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
        **{name: getattr(settings, name) for name in OF_AN_AXIS},
        "fits": option.fits,
        "compiled": option.compiled,
        "peak_hbm_gib": option.peak_bytes / GIB,
        "weights_gib": memory.weights / GIB,
        "optimizer_gib": memory.optimizer / GIB,
        "activations_gib": max(0, option.peak_bytes - memory.weights - memory.optimizer) / GIB,
        "step_seconds": price.seconds,
        "tokens_per_second": settings.batch_size * settings.seq_len / price.seconds,
        "idle_share": option.candidate.workload.pipeline.idle_share,
        "hidden_share": _hidden(price.waiting, price.traffic),
        "hidden_expert_share": _hidden(price.expert_waiting, price.expert_traffic),
        "bound_by": f"{largest} ({parts[largest] / price.seconds:.0%})",
    }


def _parts(row: dict[str, Any]) -> list[str]:
    """What tells apart candidates with one mesh and one microbatch size."""
    parts = [f"M={row['pipeline_microbatches']} R={row['virtual_stages']}"] if row["virtual_stages"] else []
    if row["exchange"]:
        parts.append(row["exchange"] + f"×{row['exchange_chunks']}" * (row["exchange_chunks"] > 1))
    return parts


def _hidden(waiting: float, traffic: float) -> float | None:
    return max(0.0, 1 - waiting / traffic) if traffic else None


def _overlap_notes(option: Option) -> list[str]:
    workload, notes = option.candidate.workload, []
    if workload.mesh["stage"] > 1:
        notes.append(f"Pipeline: {workload.pipeline}.")
    if (share := _hidden(option.price.expert_waiting, option.price.expert_traffic)) is not None:
        notes.append(
            f"Expert traffic: {workload.exchange} in {workload.exchange_chunks} chunk(s); {share:.0%} hidden."
        )
    return notes


def _command(given: PlanSettings, taken: Candidate[Any]) -> str:
    """`train` with what the user set and what the plan chose."""
    values = {
        field.name: getattr(given, field.name)
        for field in dataclasses.fields(TrainSettings)
        if getattr(given, field.name) != field.default
    }
    values |= {"batch_size": taken.workload.batch_size} | taken.chosen
    values |= {"data": given.data or "DATA", "output": given.output or "runs/tuned", "device": "tpu"}
    values.pop("simulate", None)
    return shlex.join(["tpu-tune", "train", *as_flags(values)])
