"""The chunked delta rule and Mamba-2 beside transformers', forward and backward, in float32 on this CPU.

One row, at the sizes of a layer of Qwen3.5 0.8B and of Granite 4.0 H 350M. Each measurement has a process of
its own. Its memory is how far the resident set rises over what the process held before its first pass.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

# Groups, heads, and the sizes of a key and of a value.
SIZES = {"delta rule": (16, 16, 128, 128), "Mamba-2": (1, 48, 128, 32)}


def inputs(op, length):
    """Queries, keys, values, log decays and strengths."""
    groups, heads, key_dim, value_dim = SIZES[op]
    random = np.random.default_rng(0)
    queries, keys = random.standard_normal((2, 1, length, groups, key_dim), "f") * key_dim**-0.5
    values = random.standard_normal((1, length, heads, value_dim), "f")
    strengths = random.uniform(0.01, 0.5, (1, length, heads)).astype("f")
    return queries, keys, values, -strengths * decay_rates(heads), strengths


def decay_rates(heads):
    return np.linspace(0.01, 1, heads, dtype="f")


def ours(op, length):
    import jax
    import jax.numpy as jnp

    from tpu_tune.ops import delta_rule, mamba2
    from tpu_tune.ops.recurrence import RecurrentTokens
    from tpu_tune.ops.tuning import recurrence_blocks

    chunked, (_, heads, key_dim, value_dim) = (mamba2 if op == "Mamba-2" else delta_rule).chunked, SIZES[op]

    def loss(arrays, starts):
        state = jnp.zeros((1, heads, key_dim, value_dim))
        return jnp.square(
            chunked(RecurrentTokens(*arrays, starts), state, recurrence_blocks(is_cpu=True))[0]
        ).sum()

    arguments = jax.device_put((inputs(op, length), np.zeros((1, length), bool)))
    compiled = jax.jit(jax.value_and_grad(loss)).lower(*arguments).compile()
    return lambda: float(jax.block_until_ready(compiled(*arguments))[0])


def theirs(op, length):
    import torch
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import mamba2_chunk_scan
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    arrays = [torch.tensor(array, requires_grad=True) for array in inputs(op, length)]
    queries, keys, values, log_decays, strengths = arrays
    rates = torch.tensor(-decay_rates(SIZES[op][1]), requires_grad=True)

    def run():
        if op == "Mamba-2":  # With Granite's own size of a chunk.
            outputs = mamba2_chunk_scan(values, strengths, rates, keys, queries, chunk_size=256)
        else:  # It scales the queries itself.
            outputs = torch_chunk_gated_delta_rule(queries, keys, values, log_decays, strengths)[0]
            outputs = outputs * queries.shape[-1] ** 0.5
        loss = outputs.square().sum()
        torch.autograd.grad(loss, [*arrays, rates], allow_unused=True)
        return loss.item()

    return run


def measure(library, op, length, repeats):
    run = (ours if library == "tpu-tune" else theirs)(op, length)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        loss = run()
        seconds.append(time.perf_counter() - started)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return {"seconds": statistics.median(seconds[1:]), "bytes": peak - before, "loss": loss}


def in_a_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.recurrence", "--one", json.dumps(arguments)]
    done = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192, 16_384])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        print(json.dumps(measure(*json.loads(given.one))))
        return
    print("| Op | Library | Tokens | Seconds | MB | Sum of squared outputs |\n" + "|---" * 6 + "|")
    for op in SIZES:
        for library, length in [
            ("transformers", given.lengths[0]),
            *(("tpu-tune", n) for n in given.lengths),
        ]:
            found = in_a_process(library, op, length, given.repeats)
            figures = f"{found['seconds']:.3f} | {found['bytes'] / 1e6:,.0f} | {found['loss']:.6g}"
            print(f"| {op} | {library} | {length:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
