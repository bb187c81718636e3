"""Manifests: the SHA-256 digests of a cached folder's files, stored beside it to detect damage."""

import contextlib
import hashlib
import json
import os
import uuid
from pathlib import Path

_ALWAYS_READ = 2**26
"""A larger file is read again only if its stamp has changed: its size, inode and times."""


def write(folder: Path) -> None:
    files = _files(folder)
    stamps = _stamps(files)
    for name in stamps:  # Otherwise a power cut could lose a file's content and keep its stamp.
        with files[name].open("rb") as file:
            os.fsync(file.fileno())
    _save(folder, {name: _digest(path) for name, path in files.items()}, stamps)


def digests_of(folder: Path) -> dict[str, str]:
    return json.loads(_path(folder).read_bytes())["digests"]


def exists(folder: Path) -> bool:
    return os.path.isfile(_path(folder))  # noqa: PTH113 (It raises nothing.)


def is_whole(folder: Path) -> bool:
    try:
        manifest = json.loads(_path(folder).read_bytes())
        return _matches(folder, dict(manifest["digests"]), dict(manifest["stamps"]))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _matches(folder: Path, digests: dict[str, str], stamps: dict[str, str]) -> bool:
    files = _files(folder)
    if not folder.is_dir() or files.keys() != digests.keys():
        return False
    stamps_now = _stamps(files)
    for name, path in files.items():
        is_untouched = name in stamps_now and stamps_now[name] == stamps.get(name)
        if not is_untouched and _digest(path) != digests[name]:
            return False
    if stamps_now != stamps:  # The cache was copied, perhaps to where it cannot be written.
        with contextlib.suppress(OSError):
            _save(folder, digests, stamps_now)
    return True


def _files(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _stamps(files: dict[str, Path]) -> dict[str, str]:
    """The stamp of each large file."""
    stamps = {}
    for name, path in files.items():
        status = path.stat()
        if status.st_size > _ALWAYS_READ:
            stamps[name] = f"{status.st_size}-{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return stamps


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.manifest")


def _save(folder: Path, digests: dict[str, str], stamps: dict[str, str]) -> None:
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.manifest")
    draft.write_text(json.dumps({"digests": digests, "stamps": stamps}))
    draft.replace(_path(folder))
