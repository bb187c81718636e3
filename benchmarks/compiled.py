"""Compiles stock KerasHub's train step and tpu-tune's for v5e-8, and prices both with one estimator.

Gemma 7B, 8 full rows, bfloat16, AdamW, and LoRA of rank 4 on query and value unless a line says otherwise.
In full tuning our Adam moments are bfloat16, and stock's are float32, since it has no such setting.
"""

import argparse
import dataclasses
import time

from benchmarks import stock
from benchmarks.cases import FULL, QV, case
from tpu_tune.families import known_config
from tpu_tune.planning import compiler
from tpu_tune.planning.pricing import price
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import GIB, parse_slice
from tpu_tune.train.jobs import make_job

TPU = parse_slice("v5e-8")

# Trainer, method, length, layers.
LINES = {
    "speed": [("keras-hub", "lora", 2048, 28), ("tpu-tune", "lora", 2048, 28)],
    "length": [("keras-hub", "lora", 4096, 28), ("tpu-tune", "lora", 16384, 28)],
    "full": [("keras-hub", "full", 1024, 28), ("tpu-tune", "full", 2048, 28)],
    "depth": [("keras-hub", "lora", 2048, 7), ("tpu-tune", "lora", 2048, 7)],
}


def lower(trainer, method, length, layers, devices):
    """The lowered step, and what was chosen for it."""
    whole = known_config("gemma_7b_en")
    model_config = dataclasses.replace(whole, layers=whole.layers[:layers])
    if trainer == "keras-hub":
        rank, dtype = (4, "bfloat16") if method == "lora" else (None, "mixed_bfloat16")
        return stock.lower_gemma(
            model_config, devices, rows=8, seq_len=length, lora_rank=rank, dtype=dtype
        ), "model=8"
    more = QV if method == "lora" else FULL | {"moments": "bfloat16"}
    chosen = ranked(case("gemma_7b_en", TPU.name, length, 8, **more), whole, TPU)[0].settings
    shown = " ".join(f"{axis}={size}" for axis, size in chosen.mesh.items() if size > 1)
    return make_job(chosen, model_config, devices).lower(), f"{shown}, recompute {chosen.recompute}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LINES, default=list(LINES))
    groups = parser.parse_args().only
    devices = compiler.absent_devices(TPU)
    print(
        "| Trainer | Method | Length | Layers | Run as | Peak GiB | Step s | Compile s |"
        + "\n"
        + "|---" * 8
        + "|"
    )
    for line in (line for group in groups for line in LINES[group]):
        started = time.perf_counter()
        lowered, run_as = lower(*line, devices)
        verdict = compiler.try_compile(lowered.compile)
        seconds = time.perf_counter() - started
        step = f"{price(verdict.hlo, TPU).seconds:.3f}" if verdict.hlo else "does not fit"
        cells = (*line, run_as, f"{verdict.peak_bytes / GIB:.1f}", step, f"{seconds:.0f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
