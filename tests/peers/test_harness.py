"""lm-evaluation-harness gives the same scores through us as through its own transformers back end."""

import csv
import json
import random
from pathlib import Path

import lm_eval
import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import tpu_tune
from tests.support import models, tasks
from tests.support.cases import long
from tests.support.processes import SMOLLM

NAMES = ["choice", "answer", "perplexity"]


@pytest.fixture
def gemma_style(tmp_path):
    """Gemma's kind of template on a Llama. The random Gemma only ever repeats its prompt's last token."""
    return models.write_model(tmp_path / "model", models.LLAMA, template=models.GEMMA_STYLE)


def assert_same(ours, log, theirs, tolerance=1e-4):
    """Each prompt, each likelihood, each text, and the scores."""
    for name, expected_scores in theirs["results"].items():
        samples = tasks.read_samples(log, name)
        for sample, expected in zip(samples, theirs["samples"][name], strict=True):
            assert [arguments[0] for arguments in sample["arguments"]] == [
                a[0] for a in expected["arguments"]
            ]
            if isinstance(expected["resps"][0][0], str):
                assert sample["resps"] == expected["resps"]
            else:
                np.testing.assert_allclose(sample["resps"], expected["resps"], rtol=1e-5, atol=tolerance)
        for key in (key for key in expected_scores if "," in key and "_stderr" not in key):
            assert ours["tasks"][name][key] == pytest.approx(expected_scores[key], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "changes"),
    [
        # At this length, some prompts lose their beginning, and texts take several windows.
        pytest.param("llama", {"num_fewshot": 2, "seq_len": 64}, {}, id="plain"),
        pytest.param(
            "llama",
            {"num_fewshot": 1, "system": "Be brief."},
            {"description": "A quiz.\n", "gen_prefix": "It is"},
            id="chat",
        ),
        long(
            "gemma_style", {"num_fewshot": 1, "chat": True}, {"description": "A quiz.\n"}, id="no system role"
        ),
        long("gemma_style", {"chat": True}, {"gen_prefix": "It is "}, id="a template that trims"),
        long("llama", {}, {"doc_to_text": "{{question[:0]}}", "target_delimiter": ""}, id="no context"),
        long("mixtral", {"simulate": 8, "limit": 4}, {}, id="experts on a mesh"),
    ],
)
def test_the_scores_are_those_of_the_transformers_back_end(family, settings, changes, request, tmp_path):
    model, folder, log = request.getfixturevalue(family), tmp_path / "tasks", tmp_path / "samples.jsonl"
    tasks.write_task(folder, "choice", tasks.CHOICE, **changes)
    tasks.write_task(folder, "answer", tasks.ANSWER, **changes)
    tasks.write_task(folder, "perplexity", tasks.PERPLEXITY)
    ours = tpu_tune.evaluate(model, tasks=folder, log_samples=log, **{"simulate": 1} | settings)

    back_end = HFLM(str(model), device="cpu", dtype="float32", max_length=settings.get("seq_len"))
    if family == "gemma_style":  # A real Gemma's generation_config.json lists both.
        back_end.model.generation_config.eos_token_id = [models.END, models.TURN_END]
    theirs = lm_eval.simple_evaluate(
        back_end,
        tasks=NAMES,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        num_fewshot=settings.get("num_fewshot"),
        limit=settings.get("limit"),
        system_instruction=settings.get("system"),
        apply_chat_template="system" in settings or "chat" in settings,
        bootstrap_iters=0,
    )
    assert sorted(ours["tasks"]) == sorted(theirs["results"]) == sorted(NAMES)
    assert theirs["results"]["answer"]["chrf,none"] > 0
    assert_same(ours, log, theirs)


def write_real_tasks(folder, shared_data):
    """The harness's GSM8K, on training rows and with shorter answers, and Banking77 with four choices."""
    with (shared_data / "gsm8k/train.jsonl").open() as file:
        problems = [json.loads(next(file)) for _ in range(100)]
    gsm8k = {
        "include": str(Path(lm_eval.tasks.__file__).with_name("gsm8k") / "gsm8k.yaml"),
        "dataset_name": None,
        "generation_kwargs": {"until": ["Question:", "</s>", "<|im_end|>"], "max_gen_toks": 96},
    }
    tasks.write_task(folder, "gsm8k_train", gsm8k, problems)
    with (shared_data / "banking77/test.csv").open() as file:
        queries = list(csv.DictReader(file))
    topics, draws, rows = sorted({query["category"] for query in queries}), random.Random(0), []
    for query in draws.sample(queries, 100):
        choices = draws.sample([topic for topic in topics if topic != query["category"]], 3)
        choices.insert(label := draws.randrange(4), query["category"])
        rows.append(
            {"text": query["text"], "choices": [c.replace("_", " ") for c in choices], "label": label}
        )
    tasks.write_task(folder, "banking77", tasks.CHOICE, rows, doc_to_text="Customer: {{text}}\nTopic:")
    return ["gsm8k_train", "banking77"]


@pytest.mark.slow
@pytest.mark.long
def test_the_real_smollm2(shared_data, tmp_path, optimized):
    folder, log = tmp_path / "tasks", tmp_path / "samples.jsonl"
    names, shared = write_real_tasks(folder, shared_data), {"num_fewshot": 1, "limit": 10}
    ours = tpu_tune.evaluate(SMOLLM, tasks=folder, log_samples=log, simulate=1, **shared)
    theirs = lm_eval.simple_evaluate(
        HFLM(SMOLLM, device="cpu", dtype="float32"),
        tasks=names,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        **shared,
    )
    likelihoods = [
        [sample["resps"] for sample in samples]
        for samples in (tasks.read_samples(log, "banking77"), theirs["samples"]["banking77"])
    ]
    print(f"Largest difference in a log-likelihood: {np.abs(np.subtract(*likelihoods)).max():.1e}")
    print(f"Ours: {ours['tasks']}\nTheirs: {theirs['results']}")
    assert_same(ours, log, theirs, tolerance=1e-3)
