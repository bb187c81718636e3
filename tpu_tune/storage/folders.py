"""Writes folders so that they appear whole or not at all: outputs, copies and the cache."""

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.storage import manifests

_OWNER_ONLY = 0o700


def cache_folder(name: str) -> Path:
    """Where things are kept that can be made again. It need not exist yet.

    The cache holds users' data, so the folder around all of it is closed to others."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpu-tune"
    with contextlib.suppress(OSError):  # Whoever then cannot write there says so.
        root.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        if root.stat().st_mode & 0o077:
            root.chmod(_OWNER_ONLY)
    return root / name


@contextlib.contextmanager
def whole_or_nothing(output: Path, is_private: bool = False) -> Iterator[Path]:
    """A scratch folder that becomes `output` once everything is written."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not an empty folder. Choose a new folder as --output.")
    scratch = output.with_name(f".{output.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        _remove_abandoned(output)
        scratch.mkdir(_OWNER_ONLY if is_private else 0o777, parents=True)
        with _held(scratch):
            yield scratch
            scratch.rename(output)
    except OSError as error:
        raise UserError(f"Could not write {output}: {error}. Check its permissions and free space.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[bool]:
    """Whether this process got the folder's lock, which ends with the process."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        except OSError:
            is_held = False
        yield is_held
    finally:
        os.close(handle)


def _remove_abandoned(output: Path) -> None:
    """What a process that was killed has left of `output`."""
    for scratch in output.parent.glob(f".{glob.escape(output.name)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError), _held(scratch) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(scratch)


def cached(kind: str, key: str, make: Callable[[Path], None], adopts: bool = False) -> Path:
    """The cache's folder for `key`, which `make` fills at first, and after damage. Processes take turns.

    With `adopts`, a folder that has no manifest is trusted: it appeared whole, and `make` may differ."""
    folder = cache_folder(kind) / key
    if adopts and not manifests.exists(folder) and any(folder.glob("*")):
        with contextlib.suppress(OSError):  # A cache that cannot be written can still be read.
            manifests.write(folder)
        return folder
    if manifests.is_whole(folder):
        return folder
    with _writing_to(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.with_suffix(".lock")).acquire()
    with lock:
        if manifests.is_whole(folder):
            return folder
        if folder.is_dir() and manifests.exists(folder):
            say(f"The cached {kind} in {folder} failed their check, and are made again.")
        new = folder.with_name(f"{key}.new")
        shutil.rmtree(new, ignore_errors=True)
        with whole_or_nothing(new, is_private=True) as scratch:
            make(scratch)
        with _writing_to(folder.parent):
            shutil.rmtree(folder, ignore_errors=True)
            new.rename(folder)
            manifests.write(folder)
    return folder


@contextlib.contextmanager
def _writing_to(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the cache {cache}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
        ) from None


def key_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def remembered(facts: object, work_out: Callable[[], str]) -> str:
    """What `work_out` gave the first time that it was asked about `facts`."""

    def make(folder: Path) -> None:
        (folder / "answer").write_text(work_out(), encoding="utf-8")

    return (cached("answers", key_of(facts), make) / "answer").read_text(encoding="utf-8")


def link_tree(source: Path, target: Path) -> None:
    """Copies a folder over `target`. Hard links, where they work, take no more space."""

    def link_or_copy(source: Path, target: Path) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)

    shutil.rmtree(target, ignore_errors=True)
    with whole_or_nothing(target) as scratch:
        for file in filter(Path.is_file, source.rglob("*")):  # A read-only source's modes stay behind.
            (copy := scratch / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(file.resolve(), copy)
