"""Finds the tasks that --tasks names. It only reads their YAML: none of their Python runs here."""

import difflib
import fnmatch
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval.api.metrics  # noqa: F401 (It registers the metrics.)
import yaml
from lm_eval.api.registry import metric_registry
from lm_eval.tasks import TaskManager

from tpu_tune.compat import private_apis
from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.storage.files import user_path

Index = dict[str, Any]
"""The harness's entry for each name of a task, a group or a tag."""
Config = dict[str, Any]

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class TaskSelection:
    names: list[str]
    """Of tasks, groups and tags, in the order given."""
    index: Index


def select_tasks(given: Sequence[str]) -> TaskSelection:
    """`given` has names, patterns of names, and paths. Tasks that we do not run are refused."""
    local: Index = {}
    in_paths = {word: _add_path(user_path(word), local) for word in given if _is_path(word)}
    catalog = _Catalog(local)
    found = [name for word in given for name in in_paths.get(word) or catalog.matching(word)]
    names = list(dict.fromkeys(found))
    for name in names:
        for config in catalog.configs(name):
            _refuse_unsupported(config)
    return TaskSelection(names, catalog.index)


def _is_path(word: str) -> bool:
    """By its form alone, so that a folder which happens to have a task's name never replaces that task."""
    return "/" in word or word.endswith(_SUFFIXES) or word in (".", "..")


def _add_path(path: Path, index: Index) -> list[str]:
    """Adds a file's or a folder's tasks to `index`. Gives the names to run: a group stands for its tasks."""
    if not path.exists():
        raise UserError(f"--tasks names {path}, which does not exist. Relative paths start at {Path.cwd()}.")
    configs = _read_all(path) if path.is_dir() else {path: _read(path)}
    configs = {file: config for file, config in configs.items() if _name_of(config)}
    if not configs:
        raise UserError(f"{path} defines no task. A task is a YAML file with the key 'task', or 'group'.")
    members = {name for config in configs.values() for name in _member_names(config)}
    for file, config in configs.items():
        _add(file, config, index)
    if members and path.is_file():
        for file, config in _read_all(path.parent).items():
            if _name_of(config):
                _add(file, config, index)
    members |= {
        task for name in members if name in index for task in index[name].tags if _is_tag(index[name])
    }
    names = [_name_of(config) for config in configs.values()]
    return [name for name in names if name not in members] or names


def _read_all(folder: Path) -> dict[Path, Config]:
    """Subfolders are left out: a run or a model may lie there, and their files must never name code."""
    return {file: _read(file) for file in sorted(folder.iterdir()) if file.suffix in _SUFFIXES}


def _read(file: Path) -> Config:
    try:
        return private_apis.lm_eval_task_config(file)
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {file} as a task: {error}") from None


def _add(file: Path, config: Config, index: Index) -> None:
    name, file = _name_of(config), file.resolve()
    if name in index and index[name].yaml_path != file:
        other = index[name].yaml_path or "a tag"
        raise UserError(f"Both {other} and {file} have the name '{name}'. Rename one.")
    if name not in index:
        private_apis.lm_eval_add_to_index(config, file, index)


def _name_of(config: Config) -> str:
    """Empty for a file that is only there to be included."""
    name = config.get("group", config.get("task"))
    return name if isinstance(name, str) else ""


def _members(config: Config) -> list[Any]:
    """Of a group: names, and configs that change a task or define one."""
    members = config.get("task")
    return members if isinstance(members, list) else []


def _member_names(config: Config) -> Iterator[str]:
    for member in _members(config):
        if isinstance(member, dict):
            yield _name_of(member)
            yield from _member_names(member)
        else:
            yield str(member)


def _is_tag(entry: Any) -> bool:
    return entry.cfg is None


@functools.cache
def _built_in() -> Index:
    say("Reading the harness's list of tasks.")
    return TaskManager().task_index


class _Catalog:
    """The user's tasks, and the harness's own once a name calls for them: those take seconds to read."""

    def __init__(self, local: Index) -> None:
        self.index = local
        self._has_built_in = False

    def matching(self, pattern: str) -> list[str]:
        if self._has(pattern):
            return [pattern]
        if names := sorted(name for name in self.index if fnmatch.fnmatchcase(name, pattern)):
            return names
        raise self._unknown(pattern)

    def configs(self, name: str, within: tuple[str, ...] = ()) -> Iterator[Config]:
        """Those of all that `name` runs. `within` has the groups that led here."""
        if name in within:
            raise UserError(f"The group '{name}' contains itself. Remove it from its list of tasks.")
        if not self._has(name):
            raise self._unknown(name)
        entry = self.index[name]
        if _is_tag(entry):
            for task in sorted(entry.tags):
                yield from self.configs(task, (*within, name))
        else:
            yield from self._with_members(entry.cfg, (*within, name))

    def _with_members(self, config: Config, within: tuple[str, ...]) -> Iterator[Config]:
        yield config
        for member in _members(config):
            if not isinstance(member, dict):
                yield from self.configs(str(member), within)
                continue
            yield from self._with_members(member, within)
            if self._has(_name_of(member)):
                yield from self.configs(_name_of(member), within)

    def _has(self, name: str) -> bool:
        if name not in self.index and not self._has_built_in:
            self.index, self._has_built_in = _built_in() | self.index, True
        return name in self.index

    def _unknown(self, name: str) -> UserError:
        if name and Path(name).is_dir():
            fix = f"For the tasks in that folder, write ./{name}"
        elif near := difflib.get_close_matches(name, self.index):
            fix = f"Did you mean {' or '.join(map(repr, near))}?"
        else:
            fix = "The command `lm-eval ls tasks` lists them."
        return UserError(f"There is no task '{name}'. {fix}")


def _refuse_unsupported(config: Config) -> None:
    """Before the task is built, since that imports its Python, and HumanEval's then runs code at once."""
    name = _name_of(config)
    if config.get("unsafe_code", False) is not False:
        raise UserError(
            f"The task '{name}' runs code that the model writes, which tpu-tune never does. Export the "
            "model, and run lm-eval on it in a sandbox."
        )
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise UserError(f"The task '{name}' has images or audio, and tpu-tune runs only text. Leave it out.")
    generates = config.get("output_type", "generate_until") == "generate_until"
    if not generates or config.get("process_results") or "class" in config:
        return  # The harness calls no metric's function then.
    for metric in config.get("metric_list") or ():
        function = metric.get("metric") if isinstance(metric, dict) else None
        is_name = isinstance(function, str) and "/" not in function  # A !function has become a path.
        if is_name and (metric.get("hf_evaluate") or function not in metric_registry):
            raise UserError(
                f"The task '{name}' would download its metric '{function}' from the Hub as code, which "
                f"tpu-tune never does. Use a !function, or one of: {', '.join(sorted(metric_registry))}."
            )
