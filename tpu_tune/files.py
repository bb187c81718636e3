"""Reads users' text, YAML and JSON files as data, with errors that name the file."""

import codecs
import json
import os
import re
import reprlib
from pathlib import Path
from typing import Any

import yaml

from tpu_tune.errors import UserError


class _Loader(yaml.SafeLoader):
    """Safe YAML that refuses a repeated key, where PyYAML would keep the last one."""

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
        raise UserError(f"{reprlib.repr(str(name))} cannot be the name of a file or folder. Give a path.")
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
    text = read_text(path)
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Use single quotes around a backslash." if "escape" in str(error) else "Correct that line."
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
