"""Which tasks --tasks names, and what is refused before any of their Python runs."""

from pathlib import Path

import lm_eval.tasks
import pytest

from tests.support import tasks
from tests.support.cases import long
from tpu_tune.errors import UserError
from tpu_tune.harness import selection
from tpu_tune.harness.selection import select_tasks


@pytest.fixture
def no_built_in(monkeypatch):
    """Reading the harness's own tasks takes seconds."""
    monkeypatch.setattr(selection, "_built_in", dict)


def names(*given):
    return select_tasks(list(map(str, given))).names


def test_a_folder_gives_its_own_tasks_and_a_group_stands_for_its_members(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_built_in", lambda: pytest.fail("Local tasks need no others."))
    tasks.write_task(tmp_path, "alone", tasks.CHOICE)
    member = tasks.write_task(tmp_path, "member", tasks.CHOICE)
    tasks.write_task(tmp_path, "tagged", tasks.CHOICE, tag="label")
    tasks.write_task(tmp_path / "a_run", "below", tasks.CHOICE)
    (tmp_path / "_template.yaml").write_text("output_type: multiple_choice")
    group = tasks.write_group(tmp_path, "both", ["member", "label"])
    assert names(tmp_path) == ["alone", "both"]
    assert names(group) == ["both"]
    assert "below" not in select_tasks([str(group)]).index
    assert names(member, member) == ["member"]


def test_a_bare_name_is_never_a_folder(tmp_path, monkeypatch, no_built_in):
    tasks.write_task(tmp_path / "quiz", "inner", tasks.CHOICE)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"no task 'quiz'.*write \./quiz"):
        names("quiz")
    assert names("./quiz") == ["inner"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unsafe_code": True}, "runs code that the model writes"),
        ({"doc_to_image": "picture"}, "images or audio"),
        ({"metric_list": [{"metric": "rouge"}]}, "download its metric 'rouge'.*exact_match"),
        ({"metric_list": [{"metric": "exact_match", "hf_evaluate": True}]}, "download its metric"),
    ],
)
def test_a_task_is_refused_before_its_python_is_imported(changes, message, tmp_path, no_built_in):
    (tmp_path / "utils.py").write_text("raise SystemExit('Imported')")
    more = "process_docs: !function utils.clean"
    task = tasks.write_task(tmp_path, "task", tasks.ANSWER, more=more, tag="label", **changes)
    by_tag = tasks.write_group(tmp_path, "by_tag", ["label"])
    changed = tasks.write_group(tmp_path, "changed", [{"task": "task", "unsafe_code": False}])
    for path in (task, by_tag, changed):
        with pytest.raises(UserError, match=message):
            names(path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "defines no task"),
        ({"a.yaml": "task: [unclosed"}, r"Cannot read .*a\.yaml"),
        ({"a.yaml": "task: a\ninclude: gone.yaml"}, r"Cannot read .*gone\.yaml"),
        ({"a.yaml": "task: same", "b.yml": "task: same"}, "have the name 'same'"),
        ({"a.yaml": "group: a\ntask: [a]"}, "contains itself"),
        ({"a.yaml": "group: a\ntask: [quis]", "b.yaml": "task: quiz"}, "no task 'quis'. Did you mean 'quiz'"),
    ],
)
def test_bad_files_are_refused(files, message, tmp_path, no_built_in):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        names(tmp_path)


def test_a_missing_path_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"quiz\.yaml, which does not exist"):
        names(tmp_path / "quiz.yaml")


@pytest.mark.parametrize("folders", ["gsm8k hellaswag arc humaneval humaneval_infilling", long(None)])
def test_the_harness_own_tasks(folders, monkeypatch):
    if folders:
        paths = [Path(lm_eval.tasks.__file__).with_name(name) for name in folders.split()]
        index = lm_eval.tasks.TaskManager(include_path=paths, include_defaults=False).task_index
        monkeypatch.setattr(selection, "_built_in", lambda: index)
    assert names("gsm8k", "hellaswag", "ai2_arc", "arc_e?sy") == ["gsm8k", "hellaswag", "ai2_arc", "arc_easy"]
    with pytest.raises(UserError, match=r"no task 'helaswag'\. Did you mean 'hellaswag'"):
        names("gsm8k", "helaswag")
    for name in ("humaneval", "humaneval_infilling"):  # A task, and a group.
        with pytest.raises(UserError, match="runs code that the model writes"):
            names(name)
