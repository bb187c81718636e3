"""Finds the files that a path, a folder, a glob or a gs:// address names."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tpu_tune.data.readers.data_file import DataFile
from tpu_tune.errors import UserError
from tpu_tune.storage import buckets
from tpu_tune.storage.files import require_file, user_path

_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = ("__pycache__", "node_modules", "__MACOSX")


def find_files(name: str) -> tuple[list[DataFile], list[str]]:
    """The files that `name` matches, sorted by path, and the hidden files and links that it skips."""
    passed_over: list[str] = []
    if buckets.is_bucket(name):
        with buckets.explained(name):
            files = list(_in_bucket(name, passed_over))
    elif re.match(r"[a-z][a-z0-9]+://", name):
        raise UserError(f"Data cannot be read from {name.partition(':')[0]}:// addresses. Download it first.")
    else:
        try:
            files = list(_on_disk(user_path(name), passed_over))
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
            ) from None
    if not files:
        raise UserError(f"{name} holds or matches no file. Check the path.")
    return sorted(files, key=lambda file: file.relative), passed_over


def is_glob(name: str) -> bool:
    return bool(_WILDCARD.search(name)) and (buckets.is_bucket(name) or not user_path(name).exists())


def local_file(path: Path, relative: str, label: str | None = None) -> DataFile:
    stat = path.stat()
    return DataFile(
        str(path),
        label or str(path),
        relative,
        stat.st_size,
        f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_ctime_ns}",
    )


def _on_disk(path: Path, passed_over: list[str]) -> Iterator[DataFile]:
    if path.is_dir():
        yield from _in_folder(path, path, passed_over)
    elif not path.exists() and _WILDCARD.search(str(path)):
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = str(path.relative_to(root))
        for match in glob.iglob(pattern, root_dir=root, recursive=True):  # noqa: PTH207 (It skips dot files.)
            if PurePosixPath(match).name.startswith("~$"):
                passed_over.append(match)
            elif (root / match).is_file():
                yield local_file(root / match, match)
            elif "**" not in pattern:
                passed_over.append(f"{match}/")
    else:
        require_file(path)
        yield local_file(path, path.name)


def _in_folder(root: Path, folder: Path, passed_over: list[str]) -> Iterator[DataFile]:
    with os.scandir(folder) as entries:
        for entry in entries:
            path = Path(entry.path)
            if _is_hidden(entry.name) or not (entry.is_file() or entry.is_dir(follow_symlinks=False)):
                passed_over.append(str(path.relative_to(root)))
            elif entry.is_dir():
                yield from _in_folder(root, path, passed_over)
            else:
                yield local_file(path, path.relative_to(root).as_posix())


def _in_bucket(name: str, passed_over: list[str]) -> Iterator[DataFile]:
    filesystem, path = buckets.filesystem(), name.removeprefix(buckets.PREFIX).rstrip("/")
    if wildcard := _WILDCARD.search(path):
        root, found = path[: wildcard.start()].rpartition("/")[0], filesystem.glob(path, detail=True)
    elif (about := filesystem.info(path))["type"] == "file":
        root, found = path.rpartition("/")[0], {path: about}
    else:
        root, found = path, filesystem.find(path, detail=True)
    for key, about in found.items():
        url, relative = buckets.PREFIX + key, key.removeprefix(f"{root}/")
        if about["type"] != "file" or key.endswith("/"):
            continue
        if key != path and any(map(_is_hidden, relative.split("/"))):
            passed_over.append(relative)
        else:
            yield DataFile(url, url, relative, int(about["size"]), str(about["generation"]))


def _is_hidden(name: str) -> bool:
    """Excel keeps a file ~$NAME beside a workbook that is open."""
    return name.startswith((".", "~$")) or name in _NOT_DATA
