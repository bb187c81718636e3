"""Measures generation on this machine: the command `tpu-tune generate` beside transformers' `generate`.

SmolLM2-135M-Instruct in float32, on GSM8K's questions. Our time is that of the whole command, from the start
of Python to its exit, after one run that warms the compile cache. transformers' is that of generation alone,
with the model loaded, in batches of 16. It needs torch: use .venv-peers/bin/python.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, NEW_TOKENS, PEER_BATCH = 48, 192, 16
SAMPLED_PROMPTS, SAMPLES = 6, 8
GSM8K = Path(__file__).parents[2] / "shared/data/gsm8k/train.jsonl"


def run_command(questions, *flags):
    """The seconds of the whole command, and each answer's token ids."""
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder) / "prompts.jsonl"
        prompts.write_text("".join(json.dumps({"prompt": question}) + "\n" for question in questions))
        command = [sys.executable, "-m", "tpu_tune.cli.main", "generate", "--model", MODEL, "--details"]
        command += ["--prompts", prompts, "--dtype", "float32", "--max-new-tokens", str(NEW_TOKENS), *flags]
        start = time.perf_counter()
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, [json.loads(line)["token_ids"] for line in output.splitlines()]


class Peer:
    def __init__(self):
        import torch
        import transformers

        self._torch, self._device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self._model = model.to(self._device)
        self.generate(["Warm up."], max_new_tokens=4)

    def generate(self, questions, samples=1, max_new_tokens=NEW_TOKENS):
        """The seconds, and each answer's token ids with any end token."""
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples > 1 else {}
        answers, start, at_once = [], time.perf_counter(), PEER_BATCH // samples
        self._torch.manual_seed(0)
        for first in range(0, len(questions), at_once):
            inputs = self._inputs(questions[first : first + at_once])
            rows = self._model.generate(**inputs, max_new_tokens=max_new_tokens, **sampling)
            answers += rows[:, inputs["input_ids"].shape[1] :].tolist()
        seconds, end = time.perf_counter() - start, self._tokenizer.eos_token_id
        return seconds, [ids[: ids.index(end) + 1] if end in ids else ids for ids in answers]

    def gap_where_they_part(self, question, ours, theirs):
        """Between transformers' logits for the two tokens."""
        at = next(index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
        ids = self._inputs([question])["input_ids"][0].tolist() + ours[:at]
        with self._torch.no_grad():
            logits = self._model(self._torch.tensor([ids], device=self._device)).logits[0, -1]
        return abs(float(logits[ours[at]] - logits[theirs[at]]))

    def _inputs(self, questions):
        chats = [[{"role": "user", "content": question}] for question in questions]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        return self._tokenizer.apply_chat_template(chats, **options).to(self._device)


def one_prompt(question):
    """In this process, with the model loaded and its programs compiled, as transformers is measured."""
    import tpu_tune

    model = tpu_tune.load(MODEL, dtype="float32")
    model.generate(question, max_new_tokens=NEW_TOKENS)
    start = time.perf_counter()
    completion = model.generate(question, max_new_tokens=NEW_TOKENS, details=True)
    return time.perf_counter() - start, [completion.token_ids]


def report(job, ours, theirs):
    rates = []
    print(job)
    for name, (seconds, answers) in (("tpu-tune", ours), ("transformers", theirs)):
        tokens = sum(map(len, answers))
        rates.append(tokens / seconds)
        print(f"  {name:13}{seconds:7.1f} s{tokens:7,} tokens{rates[-1]:8.1f} a second")
    print(f"  {rates[0] / rates[1]:.2f} times as many tokens a second", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, nargs="?", default=GSM8K, help="GSM8K's train.jsonl.")
    lines = parser.parse_args().gsm8k.read_text().splitlines()[:PROMPTS]
    questions, peer = [json.loads(line)["question"] for line in lines], Peer()

    first, _ = run_command(questions)
    ours, theirs = run_command(questions), peer.generate(questions)
    report(f"{PROMPTS} prompts, greedy. The run that warmed the cache took {first:.1f} s.", ours, theirs)
    both = zip(questions, ours[1], theirs[1], strict=True)
    gaps = [peer.gap_where_they_part(*answers) for answers in both if answers[1] != answers[2]]
    print(f"  {PROMPTS - len(gaps)} answers are equal. Where the others part, the logits' gaps are {gaps}.")

    some = questions[:SAMPLED_PROMPTS]
    ours = run_command(some, "--n", str(SAMPLES), "--temperature", "1")
    report(f"{SAMPLES} samples for each of {len(some)} prompts.", ours, peer.generate(some, SAMPLES))
    report("One prompt, both with the model loaded.", one_prompt(questions[1]), peer.generate(questions[1:2]))


if __name__ == "__main__":
    main()
