"""`eval --tasks` on a small model, against the NumPy reference. tests/peers compares it with transformers."""

import importlib.util
import json
import os
import random
import re
import sys

import datasets
import numpy as np
import pytest
import tokenizers

import tpu_tune
from tests.support import models, reference, runs, tasks
from tpu_tune import UserError
from tpu_tune.api import inference
from tpu_tune.cli.main import main
from tpu_tune.harness import library


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(inference, "load_together", lambda *_: pytest.fail("The weights were loaded."))


@pytest.fixture(scope="module")
def tokenizer(llama):
    return tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))


def likelihood(model, context, continuation):
    logprobs = reference.log_softmax(reference.logits(*model, [*context, *continuation][:-1]))
    return sum(logprobs[len(context) - 1 + n, token] for n, token in enumerate(continuation))


def test_the_command_scores_as_the_reference_does_without_torch(llama, tokenizer, tmp_path, capsys):
    model, folder, log = reference.read_model(llama), tmp_path / "tasks", tmp_path / "samples.jsonl"
    tasks.write_task(folder, "choice", tasks.CHOICE)
    tasks.write_task(folder, "answer", tasks.ANSWER)
    tasks.write_group(folder, "all", ["choice"], aggregate_metric_list=[{"metric": "acc"}])
    command = ["eval", "--model", str(llama), "--tasks", str(folder), "--simulate", "1", "--limit", "5"]
    assert main([*command, "--json", "--log-samples", str(log)]) == 0
    out, err = capsys.readouterr()
    scores = json.loads(out)["tasks"]  # The harness prints while it bootstraps, and must not do so here.
    assert "Add --chat" in err
    assert "torch" not in sys.modules
    assert not importlib.util.find_spec("torch")

    right = []
    samples = zip(tasks.read_samples(log, "choice"), tasks.read_samples(log, "answer"), strict=True)
    for row, (choice, answer) in zip(tasks.ROWS[:5], samples, strict=True):
        prompt = tokenizer.encode(f"Q: {row['question']}\nA:").ids
        expected = [likelihood(model, prompt, tokenizer.encode(f" {c}").ids[1:]) for c in row["choices"]]
        np.testing.assert_allclose([response[0][0] for response in choice["resps"]], expected, atol=1e-3)
        right.append(np.argmax(expected) == row["label"])
        ids = [*reference.greedy(*model, prompt, 12), models.END]
        assert answer["resps"] == [
            [re.split("[aeiouAEIOU]", tokenizer.decode(ids[: ids.index(models.END)]))[0]]
        ]
    assert scores["choice"]["acc,none"] == scores["all"]["acc,none"] == pytest.approx(np.mean(right))
    assert (scores["choice"]["examples"], scores["all"]["members"]) == (5, ["choice"])

    assert main(command) == 0
    cells = f" +5 +0 +acc +{np.mean(right):.4f} .*"
    assert re.search(f"\nall{cells}\n  choice{cells}\n +acc_norm", capsys.readouterr().out)


def test_a_long_prompt_loses_its_beginning_with_a_warning(llama, tokenizer, tmp_path, capsys):
    task, log = tasks.write_task(tmp_path, "choice", tasks.CHOICE), tmp_path / "samples.jsonl"
    tpu_tune.evaluate(llama, tasks=task, seq_len=32, log_samples=log, simulate=1)
    assert "lose their beginning, to fit in 32 tokens with their answers: 3 of 18" in capsys.readouterr().err
    ids = tokenizer.encode("Q: Say it twice, and slowly\nA: it it").ids[-33:]
    expected = likelihood(reference.read_model(llama), ids[:-6], ids[-6:])
    assert tasks.read_samples(log, "choice")[-1]["resps"][0][0][0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_repeats_differ_when_they_are_sampled(llama, tmp_path):
    sampling = {"until": ["never"], "max_gen_toks": 12, "do_sample": True, "temperature": 1.0}
    task = tasks.write_task(tmp_path, "answer", tasks.ANSWER, generation_kwargs=sampling, repeats=3)
    tpu_tune.evaluate(llama, tasks=[task], limit=2, log_samples=tmp_path / "log.jsonl", simulate=1)
    assert [len(set(s["resps"][0])) for s in tasks.read_samples(tmp_path / "log.jsonl", "answer")] == [3, 3]


@pytest.mark.slow
def test_a_run_is_prompted_as_it_was_trained_on_the_devices_and_from_its_folder(llama, tmp_path):
    chats = [{"prompt": "Hi", "response": "Yo"}] * 8
    run = runs.train(llama, chats, tmp_path / "run", steps=2, system="Ok", chat_template="bare")
    task = tasks.write_task(tmp_path, "choice", tasks.CHOICE)
    logs = {name: tmp_path / f"{name}.log" for name in ("live", "folder", "base")}
    both = tpu_tune.evaluate(run, chats, tasks=task, chat=True, log_samples=logs["live"])
    assert both["tokens"] and both["chat"] and list(both["tasks"]) == ["choice"]
    tpu_tune.evaluate(run.path, tasks=task, chat=True, log_samples=logs["folder"], simulate=1)
    tpu_tune.evaluate(
        llama, tasks=task, system="Ok", chat_template="bare", log_samples=logs["base"], simulate=1
    )
    live, folder, base = (tasks.read_samples(log, "choice")[0] for log in logs.values())
    assert live["arguments"] == folder["arguments"] == base["arguments"]
    assert re.match(r"(?s)<s>Ok.*Which barks", live["arguments"][0][0])
    np.testing.assert_allclose(live["resps"], folder["resps"], atol=1e-4)
    assert not np.allclose(live["resps"], base["resps"], atol=1e-2)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        (
            {"dataset_kwargs": {"data_files": "gone.jsonl"}},
            {},
            r"fetch the data of the task 'quiz'.*gone\.jsonl",
        ),
        ({"doc_to_text": "{{qestion}}"}, {}, "Cannot load the task 'quiz'.*qestion"),
        ({"generation_kwargs": {"until": ["."], "typical_p": 0.5}}, {}, "Remove typical_p"),
        ({}, {"num_fewshot": 9}, "enough examples for --num-fewshot"),
        ({}, {"seq_len": 513}, "at most the model's 512 positions"),
        ({}, {"log_samples": __file__}, "exists. Give --log-samples a new file"),
        ({}, {"log_samples": "no/folder/log.jsonl"}, "a local folder that exists"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(
    changes, settings, message, llama, tmp_path, no_weights
):
    task = tasks.write_task(tmp_path, "quiz", tasks.ANSWER, **changes)
    with pytest.raises(UserError, match=message):
        tpu_tune.evaluate(llama, tasks=task, simulate=1, **settings)


def test_a_chat_needs_a_template_that_takes_it(gemma, tmp_path, no_weights):
    task = tasks.write_task(tmp_path, "quiz", tasks.CHOICE)
    with pytest.raises(UserError, match="No system role"):
        tpu_tune.evaluate(gemma, tasks=task, system="Be brief.", simulate=1)
    base = models.write_model(tmp_path / "base", models.LLAMA, template=None)
    with pytest.raises(UserError, match="--chat needs a chat template"):
        tpu_tune.evaluate(base, tasks=task, chat=True, simulate=1)


def test_a_task_can_neither_report_nor_download_code_and_the_process_stays_as_it_was(llama, tmp_path):
    (tmp_path / "utils.py").write_text(
        "import datasets, evaluate, huggingface_hub\n"
        "assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY\n"
        "assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS\n"
        "assert evaluate.config.HF_EVALUATE_OFFLINE\n"
        "evaluate.load('rouge')"
    )
    task = tasks.write_task(tmp_path, "quiz", tasks.CHOICE, more="process_docs: !function utils.clean")

    def state():
        return (
            random.getstate(),
            os.environ.get("DISABLE_MULTIPROC"),
            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS,
        )

    before = state()
    with pytest.raises(UserError, match=r"^A task would download its metric 'rouge'"):
        tpu_tune.evaluate(llama, tasks=task, simulate=1)
    assert state() == before


def test_a_missing_extra_gets_its_install_command(monkeypatch):
    monkeypatch.setattr(library, "installed_version", lambda _: None)
    with pytest.raises(UserError, match=r"pip install 'tpu-tune\[lm-eval\]'"):
        tpu_tune.evaluate("no/such-model", tasks="gsm8k")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --data .* --tasks .* or both"),
        ("--data d --limit 3", "--limit has no effect without --tasks"),
        ("--data d --num-fewshot 0", "--num-fewshot has no effect without --tasks"),
        ("--data d --no-chat", "--no-chat has no effect without --tasks"),
        ("--tasks t --no-packing", "--no-packing has no effect without --data"),
        ("--tasks t --text-column text", "--text-column has no effect without --data"),
        ("--tasks t --no-chat --system Hi", "no effect with --no-chat"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(flags, message, capsys):
    assert main(["eval", "--model", "m", *flags.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
