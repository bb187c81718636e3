"""Says when an 8-bit matmul that was asked for will not pay. Nothing ever changes the precision by itself."""

import dataclasses

from tpu_tune.cost.timing import timing
from tpu_tune.cost.workload import Workload


def precision_notes(w: Workload) -> list[str]:
    if not w.matmul:
        return []
    chip, start = w.tpu.chip, f"--matmul {w.matmul} gains nothing"
    if chip.gain(w.matmul) == 1:
        better = [f" There, --matmul {other} can." for other in ("int8", "fp8") if chip.gain(other) > 1]
        return [f"{start} on {chip.name}: it rounds to 8 bits, and multiplies no faster.{''.join(better)}"]
    if not w.is_native:
        return [
            f"{start} with tiles of {w.matmul_tile}: only one that spans each sum is faster. Try "
            "--matmul-tile 65536."
        ]
    gain = timing(dataclasses.replace(w, matmul=None)).seconds / timing(w).seconds
    experts = " The experts' matmuls are rounded, but no faster." * bool(w.experts)
    if gain < 1.02:
        return [
            f"{start} for this job, by the cost model: finding the scales takes what the matmuls "
            f"save.{experts}"
        ]
    return [f"By the cost model, --matmul {w.matmul} makes this step {gain:.2f} times as fast.{experts}"]
