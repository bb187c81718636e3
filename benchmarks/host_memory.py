"""The host memory that loading and exporting a model take, each in a process of its own.

    python -m benchmarks.host_memory [MODEL]

Resident memory counts the interpreter, JAX and the pages of mapped files. Simulated devices keep their
shards in the same memory, so those are taken off.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import tpu_tune

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def load(model, devices, dtype):
    arrays = [variable.value for variable in tpu_tune.load(model, simulate=int(devices), dtype=dtype).weights]
    return sum(shard.data.nbytes for array in arrays for shard in array.addressable_shards)


def train(model, run):
    data = Path(run).with_suffix(".jsonl")
    data.write_text(json.dumps({"input_ids": list(range(8))}) + "\n")
    tpu_tune.finetune(
        model=model,
        data=data,
        output=run,
        steps=1,
        seq_len=8,
        batch_size=1,
        lora_rank=2,
        simulate=1,
    )


def export(run, output):
    tpu_tune.export(run, output)


def beyond_the_shards(job, *arguments):
    """Gigabytes at the peak."""
    command = [sys.executable, "-m", "benchmarks.host_memory", "--job", job.__name__, *map(str, arguments)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) / 1e9


def measure(model):
    with tempfile.TemporaryDirectory() as folder:
        beyond_the_shards(train, model, f"{folder}/run")
        return {
            "load on 8 devices in bfloat16": beyond_the_shards(load, model, 8, "bfloat16"),
            "load on 1 device in float32": beyond_the_shards(load, model, 1, "float32"),
            "export": beyond_the_shards(export, f"{folder}/run", f"{folder}/out"),
        }


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        shards = globals()[sys.argv[2]](*sys.argv[3:]) or 0
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - shards)
    else:
        for name, size in measure(*sys.argv[1:] or [GRANITE]).items():
            print(f"{name}: {size:.2f} GB beyond the devices' shards")
