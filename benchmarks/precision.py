"""What low precision costs in loss, and what it gains in the compiled step.

python -m benchmarks.precision loss GSM8K.jsonl [CASE ...]
python -m benchmarks.precision compiled [CASE ...]
"""

import argparse
import statistics
import tempfile

import tpu_tune
from benchmarks.cases import QV

LOSS = {
    "bfloat16": {},
    "fp8": {"matmul": "fp8"},
    "fp8-whole": {"matmul": "fp8", "matmul_tile": 65536},
    "int8": {"matmul": "int8"},
    "int8-base": {"quantize": "int8"},
    "int4-base": {"quantize": "int4"},
}
GEMMA = {"model": "gemma_7b_en", "batch_size": 8, **QV}
COMPILED = {
    "70b": {"model": "llama3.1_70b", "tpu": "v5e-8", "batch_size": 8, "quantize": "int4"},
    "8b": {"model": "llama3.1_8b", "tpu": "v5e-1", "batch_size": 1, "quantize": "int4"},
    "7b": {"model": "gemma_7b_en", "tpu": "v5e-1", "batch_size": 1, "quantize": "int4"},
    "v5e": GEMMA | {"tpu": "v5e-8"},
    "v5e-int8": GEMMA | {"tpu": "v5e-8", "matmul": "int8"},
    "v7x": GEMMA | {"tpu": "v7x-8"},
    "v7x-fp8": GEMMA | {"tpu": "v7x-8", "matmul": "fp8", "matmul_tile": 65536},
}


def loss(data, names):
    """100 steps of LoRA on all kernels, from one seed. The first case is what the others are held against."""
    first = None
    for name in names or LOSS:
        with tempfile.TemporaryDirectory() as folder:
            metrics = tpu_tune.finetune(
                model="HuggingFaceTB/SmolLM2-135M-Instruct",
                data=data,
                output=folder,
                dtype="bfloat16",
                steps=100,
                seq_len=256,
                batch_size=1,
                eval_split=0.005,
                **LOSS[name],
            ).metrics
        held_out, trained = metrics[-1]["eval_loss"], statistics.mean(line["loss"] for line in metrics[50:])
        first = first or (held_out, trained)
        print(
            f"{name}: held out {metrics[0]['initial_eval_loss']:.4f} -> {held_out:.4f} "
            f"({held_out / first[0] - 1:+.2%}); "
            f"steps 51 to 100 {trained:.4f} ({trained / first[1] - 1:+.2%})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["loss", "compiled"])
    parser.add_argument("rest", nargs="*")
    given = parser.parse_args()
    if given.kind == "loss":
        loss(given.rest[0], given.rest[1:])
    else:
        for case in given.rest or COMPILED:
            print(tpu_tune.plan(seq_len=2048, **COMPILED[case]), end="\n\n", flush=True)
