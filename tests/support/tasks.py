"""Writes small tasks for lm-evaluation-harness, with their data."""

import json
import string

import yaml

from tests.support import models

ROWS = [
    {"question": "Which barks?", "choices": ["dog", "cat", "a goldfish"], "label": 0},
    {"question": "Two and two?", "choices": ["five", "4", "none"], "label": 1},
    {"question": "The sky is", "choices": ["green", "loud", "blue"], "label": 2},
    {"question": "Où est l'été?", "choices": ["ici", "là", "\nnowhere"], "label": 1},
    {"question": "Ice is", "choices": ["cold", "hot", "x"], "label": 0},
    {"question": "Say it twice, and slowly", "choices": ["it it", "it", "no"], "label": 0},
]
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [
        {"metric": m, "aggregation": "mean", "higher_is_better": True} for m in ("acc", "acc_norm")
    ],
}
ANSWER = {
    "output_type": "generate_until",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_target": "{{choices[label]}} " + string.ascii_letters + string.digits,
    "generation_kwargs": {"until": list("aeiouAEIOU"), "max_gen_toks": 12},
    # A random model matches nothing exactly, but shares some letters with the targets.
    "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
}
PERPLEXITY = {
    "output_type": "loglikelihood_rolling",
    "doc_to_text": "",
    "doc_to_target": "{{question * 6}}",
    "metric_list": [{"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}],
}


def write_task(folder, name, kind, rows=ROWS, more="", **changes):
    """`more` is YAML to add as it is."""
    folder.mkdir(exist_ok=True)
    data = models.write_rows(folder / f"{name}.jsonl", rows)
    config = {"task": name, "dataset_path": "json", "test_split": "test", "fewshot_split": "test"}
    config["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(config | kind | changes) + more)
    return path


def write_group(folder, name, members, **changes):
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"group": name, "task": members, **changes}))
    return path


def read_samples(path, task):
    samples = map(json.loads, path.read_text().splitlines())
    return [sample for sample in samples if sample["task"] == task]
