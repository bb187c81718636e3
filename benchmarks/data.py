"""How preparing and cleaning data scale. Every case runs in a process of its own, with an empty cache.

python -m benchmarks.data prepare TEXT.txt GSM8K.jsonl [--megabytes 100 1000]
python -m benchmarks.data clean TEXT.txt [--documents 100000]
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = 30e6


def measured(cache, *arguments):
    """A command's seconds, peak gigabytes and JSON result."""
    started = time.perf_counter()
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    environment.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], env=environment, stdout=subprocess.PIPE
    )
    result = json.loads(process.stdout.read())
    usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, result


def documents(text, words):
    """Distinct texts without end, each of random stretches of `text`."""
    dice, every = random.Random(0), text.split(" ")
    while True:
        starts = (dice.randrange(len(every) - 10) for _ in range(words // 10))
        yield " ".join(word for start in starts for word in every[start : start + 10])


def tokenizer_alone(path):
    """Prints the seconds that the tokenizer takes for a sample that is in memory, and its tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with path.open() as file:
        rows = [json.loads(line) for line in file.readlines(int(SAMPLE))]
    if "text" not in rows[0]:
        chats = [
            [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}]
            for r in rows
        ]
        rows = [{"text": text} for text in tokenizer.apply_chat_template(chats, tokenize=False)]
    texts, backend, started = [row["text"] for row in rows], tokenizer.backend_tokenizer, time.perf_counter()
    batches = (backend.encode_batch_fast(texts[at : at + 1000]) for at in range(0, len(texts), 1000))
    tokens = sum(len(encoding) for batch in batches for encoding in batch)
    print(json.dumps(tokens / (time.perf_counter() - started)))


def start_again(path):
    """Prints the seconds from the first look at the model to a batch deep in the run, once all is
    imported.
    """
    from tpu_tune.api.data_loading import read_corpus
    from tpu_tune.checkpoints.opening import open_model
    from tpu_tune.config.settings import BatchSettings

    started, settings = time.perf_counter(), BatchSettings(seq_len=1024)
    corpus = read_corpus([str(path)], settings, open_model(MODEL).with_chat_settings(settings)).fitted(1024)
    corpus.batches(1024, 8, packing=True).batch(10**6)
    print(json.dumps(time.perf_counter() - started))


def prepare(folder, text, gsm8k, megabytes):
    def write(name, pieces, size):
        with (folder / name).open("w") as file:
            written = 0
            while written < size:
                written += file.write(next(pieces))
        return folder / name

    def as_lines():
        return (json.dumps({"text": document}) + "\n" for document in documents(text, 200))

    cases = [(f"{size}.jsonl", as_lines(), size) for size in megabytes]
    cases += [(f"{megabytes[0]}.txt", (f"{d}\n" for d in documents(text, 200)), megabytes[0])]
    cases += [("chats.jsonl", itertools.cycle([gsm8k.read_text()]), megabytes[0])]
    for name, pieces, size in cases:
        path = write(name, pieces, size * 1e6)
        if path.suffix == ".jsonl":
            peer = measured(folder, "benchmarks.data", "tokenizer", path)[2]
        command = (
            "tpu_tune.cli.main",
            "data",
            "inspect",
            "--model",
            MODEL,
            "--data",
            path,
            "--json",
            "--show",
            0,
        )
        seconds, peak, result = measured(folder, *command)
        speed = result["tokens"] / seconds
        whole, _, own = measured(folder, "benchmarks.data", "start", path)
        print(
            f"{name}: {seconds:.0f} s, {peak:.2f} GB, {speed:,.0f} tokens/s, which is {speed / peer:.0%} of "
            "the "
            f"tokenizer's own. Again: {whole:.1f} s for the process, {own:.1f} s after its imports",
            flush=True,
        )
        path.unlink()


def clean(folder, text, count):
    def jaccard(*texts):
        a, b = ({tuple(w[i : i + 5]) for i in range(len(w) - 4)} for w in (t.lower().split() for t in texts))
        return len(a & b) / len(a | b)

    dice, planted = random.Random(1), count // 20
    texts = list(itertools.islice(documents(text, 300), count - planted))
    copies = [" ".join("new" if dice.random() < 0.03 else w for w in t.split(" ")) for t in texts[:planted]]
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts + copies))
    similarity = {len(texts) + n + 1: jaccard(texts[n], copy) for n, copy in enumerate(copies)}
    del texts, copies
    command = (
        "tpu_tune.cli.main",
        "data",
        "clean",
        folder / "in.jsonl",
        "--output",
        folder / "out.jsonl",
        "--json",
    )
    seconds, peak, result = measured(folder, *command)
    rows = json.loads(Path(result["details"]).read_text())["rows"]
    removed = {row["line"] for row in rows if "duplicates" in row["stage"]}
    high = {line for line, value in similarity.items() if value >= 0.8}
    print(
        f"{count:,} documents, {(folder / 'in.jsonl').stat().st_size / 1e6:.0f} MB: {seconds:.0f} s, "
        f"{peak:.2f} GB"
    )
    print(f"Found {len(removed & high):,} of {len(high):,} copies at 0.8 or more.")
    low = sum(value < 0.7 for value in similarity.values())
    print(
        f"Removed {sum(similarity.get(line, 0) < 0.7 for line in removed)} rows under 0.7, with {low:,} "
        "planted."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["prepare", "clean", "tokenizer", "start"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--documents", type=int, default=100_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.case == "tokenizer":
            tokenizer_alone(*given.files)
        elif given.case == "start":
            start_again(*given.files)
        elif given.case == "prepare":
            prepare(Path(folder), given.files[0].read_text(), given.files[1], given.megabytes)
        else:
            clean(Path(folder), given.files[0].read_text(), given.documents)


if __name__ == "__main__":
    main()
