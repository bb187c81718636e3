"""The newer families on a TPU, without one: what fits by the cost model, and how long a step takes to trace.

Every job has 8 rows, bfloat16, and the default LoRA: rank 16 on all projections.
"""

import argparse
import statistics
import time

import jax

from benchmarks.cases import case
from tpu_tune.families import known_config
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import GIB, parse_slice
from tpu_tune.train.jobs import job_without_devices

GEMMA_7B, GEMMA_4_31B = case("gemma_7b_en", "v5e-8", 2048, 8), case("google/gemma-4-31B", "v5e-8", 2048, 8)
FITTING = [
    case("google/gemma-4-E4B", "v5e-1", 2048, 8, quantize="int4"),
    case("google/gemma-4-26B-A4B", "v5e-8", 2048, 8),
    GEMMA_4_31B,
    case("openai/gpt-oss-20b", "v5e-8", 2048, 8),
    case("Qwen/Qwen3.5-9B", "v5e-8", 4096, 8),
]


def first_choice(settings):
    return ranked(settings, known_config(settings.model), parse_slice(settings.tpu))[0]


def show_fits():
    print("| Model | TPU | Mesh | Recompute | Peak GiB | Tokens/s |\n" + "|---" * 6 + "|")
    for settings in FITTING:
        best = first_choice(settings)
        mesh = ",".join(f"{axis}={size}" for axis, size in best.settings.mesh.items() if size > 1)
        speed = settings.batch_size * settings.seq_len / best.price.seconds
        cells = settings.model, settings.tpu, mesh or "one chip", best.settings.recompute
        print("|", " | ".join(cells), f"| {best.memory.peak / GIB:.1f} | {speed:,.0f} |")


def seconds_to_lower(settings):
    """To trace the step and lower it, with none of JAX's caches."""
    job = job_without_devices(settings, known_config(settings.model), parse_slice(settings.tpu))
    jax.clear_caches()
    started = time.perf_counter()
    job.lower()
    return time.perf_counter() - started


def show_tracing(repeats):
    jobs = [first_choice(settings).settings for settings in (GEMMA_7B, GEMMA_4_31B)]
    _, *rounds = ([seconds_to_lower(job) for job in jobs] for _ in range(repeats + 1))  # The first imports.
    small, large = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"Gemma 7B: {small:.2f} s. Gemma 4 31B: {large:.2f} s, or {large / small:.2f} times as long.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    show_fits()
    show_tracing(repeats)
