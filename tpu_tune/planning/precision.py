"""Notes on what 8-bit matmuls and an EMA of the weights gain or cost. Neither is ever turned on by itself."""

import dataclasses

from tpu_tune.config.settings import JobSettings
from tpu_tune.console.display import byte_size
from tpu_tune.planning.cost.timing import timing
from tpu_tune.planning.cost.workload import Workload

_LARGE_AVERAGE = 2**28
_HOST_COPIES = 4
"""The average, its next value, and two steps' weights on their way."""


def precision_notes(w: Workload, settings: JobSettings) -> list[str]:
    size = 4 * w.trained
    if not settings.ema or size < _LARGE_AVERAGE:
        return _matmul_notes(w)
    return [
        *_matmul_notes(w),
        f"--ema takes up to {byte_size(_HOST_COPIES * size)} of host memory for each device. Every "
        f"{settings.ema_every or 1} step(s) it copies {byte_size(size)} off each, which the step time does "
        "not include. Raise --ema-every if the steps wait for it.",
    ]


def _matmul_notes(w: Workload) -> list[str]:
    if not w.matmul:
        return []
    chip, start = w.tpu.chip, f"--matmul {w.matmul} gains nothing"
    if chip.gain(w.matmul) == 1:
        better = [f" There, --matmul {other} can." for other in ("int8", "fp8") if chip.gain(other) > 1]
        return [f"{start} on {chip.name}: it quantizes to 8 bits, but multiplies no faster.{''.join(better)}"]
    if not w.is_native:
        return [
            f"{start} with tiles of {w.matmul_tile}: only one that spans each sum is faster. Try "
            "--matmul-tile 65536."
        ]
    gain = timing(dataclasses.replace(w, matmul=None)).seconds / timing(w).seconds
    experts = " The experts' matmuls are quantized, but no faster." if w.model.experts else ""
    if gain < 1.02:
        return [
            f"{start} for this job, by the cost model: finding the scales takes what the matmuls "
            f"save.{experts}"
        ]
    if w.model.experts:
        return [f"--matmul {w.matmul} speeds up the attention's projections alone.{experts}"]
    return []
