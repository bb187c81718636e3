"""Reads users' text, YAML and JSON files as data, with errors that name the file."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tpu_tune.console import spelling
from tpu_tune.errors import UserError, brief

_MOST_YAML_BYTES = 4 * 2**20
_MOST_YAML_VALUES = 50_000
_DEEPEST_YAML = 20
_LONGEST_NUMBER = 100


class _Loader(yaml.SafeLoader):
    """Safe YAML of a bounded size that refuses a repeated key, where PyYAML would keep the last one."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        start, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > _DEEPEST_YAML:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=start)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and node and node.end_mark is None:  # Its list or mapping has not ended yet.
            raise yaml.MarkedYAMLError(problem="an alias is inside its own anchor", problem_mark=start)
        # An alias counts as all that it stands for: ten short lines of them can stand for billions of values.
        for counted in _with_contents(node) if is_alias else [node]:
            self._count(counted, start)
        return node

    def _count(self, node: Any, start: yaml.Mark) -> None:
        length = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if length > _LONGEST_NUMBER and node.tag.endswith((":int", ":float")):
            raise yaml.MarkedYAMLError(problem="the number is too long", problem_mark=start)
        self._values += 1
        self._characters += length
        if self._values > _MOST_YAML_VALUES or self._characters > _MOST_YAML_BYTES:
            most = f"{_MOST_YAML_VALUES:,} values or {_MOST_YAML_BYTES >> 20} MiB"
            problem = f"with any aliases written out, the file holds over {most}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=start)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # As PyYAML fails on `!!bool maybe`.
            problem = f"the value is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _with_contents(node: Any) -> Iterator[yaml.Node]:
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            waiting += [part for pair in node.value for part in pair]


# YAML 1.1 reads 0100 as 64, 1:30 as 90 and 2026-01-31 as a date. Here they stay text.
_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, re.compile(r"[-+]?(0|[1-9][0-9_]*)$") if tag.endswith(":int") else pattern)
        for tag, pattern in resolvers
        if not tag.endswith(":timestamp")
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def user_path(name: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` expanded where it names a home folder."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user.)
    if "\0" in str(path) or any(len(os.fsencode(part)) > 255 for part in path.parts):
        raise UserError(f"{brief(str(name))} cannot be the name of a file or folder. Give a path.")
    spelling.keep(str(path))
    return path


def require_file(path: Path) -> None:
    if not path.is_file():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Check the path; relative ones start at {Path.cwd()}.")


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, or of a UTF-16 file with a byte-order mark. Line ends are kept."""
    require_file(path)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def read_yaml(path: Path) -> dict[Any, Any]:
    require_file(path)
    if path.stat().st_size > _MOST_YAML_BYTES:
        raise UserError(
            f"{path} is over {_MOST_YAML_BYTES >> 20} MiB, which is too large for a file of settings or "
            "rules. If it is your data, name it in --data."
        )
    text = read_text(path)
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Use single quotes around a backslash." if "escape" in str(error) else "Correct that line."
        if ":\N{NO-BREAK SPACE}" in text:
            fix = "A colon in the file has a no-break space after it. Type a plain space there."
        raise UserError(f"{path}, line {line}: bad YAML: {error.problem}. {fix}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'key: value' lines, but it holds a {type(content).__name__}.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: bad JSON: {error.msg}. Restore the file.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Restore the file.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, but it holds a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
