"""Reads users' text, YAML and JSON files as data, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from tpu_tune.console import spelling
from tpu_tune.errors import UserError, brief
from tpu_tune.storage import yaml_loader

_LONGEST_FILE_NAME = 255


def user_path(name: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` expanded where it names a home folder."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user.)
    if "\0" in str(path) or any(len(os.fsencode(part)) > _LONGEST_FILE_NAME for part in path.parts):
        raise UserError(f"{brief(str(name))} cannot be the name of a file or folder. Give a path.")
    spelling.keep_verbatim(str(path))
    return path


def require_file(path: Path) -> None:
    if not path.is_file():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Check the path; relative ones start at {Path.cwd()}.")


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, or in what its byte-order mark says. Line ends are kept."""
    raw = _read_bytes(path)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object, error.start) from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def read_yaml(path: Path) -> dict[Any, Any]:
    require_file(path)
    if path.stat().st_size > yaml_loader.MOST_BYTES:
        raise UserError(
            f"{path} is over {yaml_loader.MOST_BYTES >> 20} MiB, which is too large for a file of settings "
            "or rules. If it is your data, name it in --data."
        )
    raw = _read_bytes(path)
    try:
        content = yaml.load(raw, yaml_loader.BoundedLoader)  # PyYAML decodes it.
    except yaml.reader.ReaderError as error:
        if error.encoding != "unicode":  # That is its word for text that did decode.
            raise _not_utf8(path, raw, error.position) from None
        raise UserError(
            f"{path} holds the control character {error.character:#04x}. Remove it, or save the file as "
            "UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: bad YAML: {error.problem}. {_yaml_fix(error, raw)}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'key: value' lines, but it holds a {type(content).__name__}.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_read_bytes(path))  # The json module decodes it.
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object, error.start) from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: bad JSON: {error.msg}. Restore the file.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Restore the file.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, but it holds a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _read_bytes(path: Path) -> bytes:
    require_file(path)
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _not_utf8(path: Path, raw: bytes, offset: int) -> UserError:
    line = raw.count(b"\n", 0, offset) + 1
    return UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def _yaml_fix(error: yaml.MarkedYAMLError, raw: bytes) -> str:
    if ":\N{NO-BREAK SPACE}".encode() in raw:
        return "A colon in the file has a no-break space after it. Type a plain space there."
    if "escape" in str(error):
        return "Use single quotes around a backslash."
    if "found character '\\t'" in str(error):
        return "Indent with spaces, and not with tabs."
    return "Correct that line."
