"""Finds the files of a folder that are not data: earlier runs, and what its .gitignore files exclude."""

import functools
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import pathspec

from tpu_tune.data.readers.data_file import DataFile
from tpu_tune.errors import UserError
from tpu_tune.storage.places import Place

_END = "\0"
"""Ends each pattern and path. pathspec would also match what lies inside a folder, so that `!folder` would
bring back the secrets in it, which git does not."""


class _IgnoreRule(NamedTuple):
    pattern: pathspec.Pattern
    is_for_folders: bool


def in_run_folders(files: Sequence[DataFile]) -> set[DataFile]:
    """The files in the run folders among `files`. A run is known by its config.yaml."""
    runs = []
    for file in files:
        if file.relative.endswith("/config.yaml"):
            lines = _read(file.url).splitlines()
            if "record:" in lines and any(line.startswith("format_version:") for line in lines):
                runs.append(file.relative.removesuffix("config.yaml"))
    return {file for file in files if file.relative.startswith(tuple(runs))}


def ignored_by_git(files: Sequence[DataFile]) -> set[DataFile]:
    """The files that git would ignore if their source's folder were a repository."""
    root = files[0].url.removesuffix(files[0].relative)

    @functools.cache
    def rules_in(folder: PurePosixPath) -> list[_IgnoreRule]:
        lines = _read(f"{root}{folder / '.gitignore'}").splitlines()
        return list(filter(None, map(_parse_rule, lines)))

    @functools.cache
    def is_ignored(path: PurePosixPath, is_folder: bool) -> bool:
        if path.parent.name and is_ignored(path.parent, True):
            return True
        for folder in path.parents:  # The last rule of the nearest file wins.
            inside = f"{path.relative_to(folder)}{_END}"
            for rule in reversed(rules_in(folder)):
                if (is_folder or not rule.is_for_folders) and rule.pattern.match_file(inside):
                    return bool(rule.pattern.include)
        return False

    return {file for file in files if is_ignored(PurePosixPath(file.relative), False)}


def _parse_rule(line: str) -> _IgnoreRule | None:
    """One line of a .gitignore. None for a blank line, a comment or a broken pattern, as in git."""
    line = re.sub(r"(?<!\\) +$", "", line)
    if not line.strip("!/") or line.startswith("#") or line.endswith("\\"):
        return None
    text = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/"))
    try:
        (pattern,) = pathspec.GitIgnoreSpec.from_lines([text + _END]).patterns
    except (ValueError, re.error):
        return None
    return _IgnoreRule(pattern, line.endswith("/"))


def _read(name: str) -> str:
    try:
        return (Place(name).read() or b"").decode("utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}. Check its permissions.") from None
