"""SmolLM2 through the command line, as the README has it."""

import json
from pathlib import Path

import pytest

from tests.support.processes import SMOLLM, tpu_tune_command

pytestmark = pytest.mark.slow


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_the_demo_changes_the_answer(tmp_path):
    root = Path(__file__).parent.parent
    tpu_tune_command("train", "examples/demo.yaml", "--output", tmp_path, cwd=root)
    losses = [line["loss"] for line in metrics_of(tmp_path)]
    assert losses[-1] < losses[0] / 2
    ask = ("--prompt", "What is the capital of France?", "--max-new-tokens", 24)
    before, after = (
        tpu_tune_command("generate", "--model", model, *ask).stdout for model in (SMOLLM, tmp_path)
    )
    assert "Paris" in before
    assert "matey" not in before
    assert after.endswith("matey!\n")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_gsm8k_lowers_the_held_out_loss(shared_data, tmp_path, method):
    data = (
        "--data",
        shared_data / "gsm8k/train.jsonl",
        "--prompt-column",
        "question",
        "--response-column",
        "answer",
        "--eval-split",
        0.002,
    )
    size = ("--seq-len", 512, "--batch-size", 1, "--steps", 10)
    tpu_tune_command("train", "--model", SMOLLM, *data, *size, "--method", method, "--output", tmp_path)
    metrics = metrics_of(tmp_path)
    before, after = metrics[0]["initial_eval_loss"], metrics[-1]["eval_loss"]
    print(f"{method}: held-out loss {before:.4f} -> {after:.4f}")
    assert after < before - 0.02
