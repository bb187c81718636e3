"""How much of a run's gain in loss its default export keeps, in transformers. Needs torch.

python -m benchmarks.exports GSM8K.jsonl FOLDER [CASE ...]

The runs stay in FOLDER, so a second call only measures.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import torch
import transformers

import tpu_tune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIRATE = Path(__file__).parents[1] / "examples/pirate.jsonl"
CASES = {
    "pirate": {"seq_len": 128, "steps": 20},
    "gsm8k": {"seq_len": 320, "steps": 20},
    "full": {"seq_len": 128, "steps": 10, "method": "full"},
    "full-bfloat16": {"seq_len": 128, "steps": 10, "method": "full", "dtype": "bfloat16"},
}


class QuickLinear(torch.overrides.TorchFunctionMode):
    """bfloat16 operands and results with float32 sums, as in torch's kernel, which is slow on a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return function(*args, **kwargs or {})
        return function(*(arg if arg is None else arg.float() for arg in args)).bfloat16()


def split_gsm8k(file, folder):
    """The first 200 rows to train on, and the next 40 to score."""
    lines = file.read_text().splitlines(keepends=True)
    trained, scored = folder / "gsm8k.jsonl", folder / "gsm8k-held-out.jsonl"
    trained.write_text("".join(lines[:200]))
    scored.write_text("".join(lines[200:240]))
    return trained, scored


@functools.cache
def loss_in_tpu_tune(model, data, dtype):
    return tpu_tune.evaluate(model, data, dtype=dtype, seq_len=512, batch_size=1)["loss"]


@functools.cache
def loss_in_transformers(name, data, dtype="auto"):
    """The mean over the answers' tokens, each answer's end token included."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    assert model.dtype == torch.bfloat16
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    total = count = 0
    for line in data.read_text().splitlines():
        question, answer = json.loads(line).values()
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        targets = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + targets])
        with torch.no_grad(), QuickLinear():
            total += model(torch.tensor([prompt + targets]), labels=labels).loss.item() * len(targets)
        count += len(targets)
    return total / count


def weights_of(export):
    return [file.read_bytes() for file in sorted(export.glob("*.safetensors"))]


def measure(name, trained, scored, folder):
    settings = {"dtype": "float32", "batch_size": 1} | CASES[name]
    run = tpu_tune.finetune(model=MODEL, data=trained, output=folder / name, **settings)
    before, after = (loss_in_tpu_tune(model, scored, settings["dtype"]) for model in (MODEL, run.path))
    base = loss_in_transformers(MODEL, scored)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        default, again = (run.export(Path(scratch) / part) for part in ("default", "again"))
        assert weights_of(default) == weights_of(again)
        exported = loss_in_transformers(default, scored)
        nearest = loss_in_transformers(
            run.export(Path(scratch) / "float32", dtype="float32"), scored, "bfloat16"
        )
    gain = before - after
    print(
        f"{name}: the run {before:.4f} -> {after:.4f}; in transformers {base:.4f} -> {exported:.4f}, which "
        f"keeps {(base - exported) / gain:.1%}; to nearest {nearest:.4f}, {(base - nearest) / gain:.1%}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    gsm8k = split_gsm8k(given.gsm8k, given.folder)
    for case in given.cases or CASES:
        measure(case, *(gsm8k if case == "gsm8k" else (PIRATE, PIRATE)), given.folder)
