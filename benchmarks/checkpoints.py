"""What checkpoints cost, and whether a long run's memory stays flat.

python -m benchmarks.checkpoints cost GSM8K.jsonl [--method full]
python -m benchmarks.checkpoints memory
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import tpu_tune
from tests.support import models
from tpu_tune.checkpoints.runs.saving import Saver
from tpu_tune.config.settings import TrainSettings
from tpu_tune.train.callbacks.progress import Progress


def cost(folder, data, method):
    """Waits for each whole checkpoint, and so charges the run for its background work too."""
    seconds, save = [], Saver.save

    def timed(self, *arguments):
        started = time.perf_counter()
        save(self, *arguments)
        self.wait()
        seconds.append(time.perf_counter() - started)

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with mock.patch.object(Saver, "save", timed):
        run = tpu_tune.finetune(
            model=model,
            data=data,
            output=folder,
            method=method,
            seq_len=512,
            batch_size=1,
            steps=6,
            checkpoint_every=2,
        )
    step = statistics.median(line["seconds"] for line in run.metrics)
    interval = min(TrainSettings.checkpoint_every * step, 60 * TrainSettings.checkpoint_minutes)
    print(
        f"{method}: a step {step:.2f} s, a checkpoint at most {max(seconds):.2f} s, or "
        f"{max(seconds) / interval:.2%}"
    )


def memory(folder):
    sizes, update = {}, Progress.on_metrics

    def watched(self, metrics):
        update(self, metrics)
        if metrics["step"] % 1000 == 900:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes[metrics["step"]] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    model = models.write_model(folder / "model", models.MIXTRAL)
    with mock.patch.object(Progress, "on_metrics", watched):
        tpu_tune.finetune(
            model=model,
            data=models.random_examples(999),
            output=folder / "run",
            steps=5000,
            seq_len=32,
            simulate=2,
            mesh="expert=2",
            eval_split=0.05,
            eval_every=500,
        )
    print(", ".join(f"step {step}: {size:.0f} MB" for step, size in sizes.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["cost", "memory"])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--method", default="lora")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cost(scratch, given.data, given.method) if given.case == "cost" else memory(Path(scratch))
