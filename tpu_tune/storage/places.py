"""A file or folder on this machine or in a bucket, with the few operations that a run's folder needs.

Not `etils.epath`, which caches a bucket's listings and so hides the files that other hosts have written.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_tune.errors import UserError
from tpu_tune.storage import buckets, disk
from tpu_tune.storage.files import user_path
from tpu_tune.storage.folders import cache_folder, key_of, link_tree


@dataclass(frozen=True)
class Place:
    """An absolute path or a gs:// address. Local operations raise OSError, and a bucket's UserError."""

    name: str

    @classmethod
    def of(cls, name: Any) -> "Place":
        """From a name that a user gave, which is checked and made absolute."""
        if buckets.is_bucket(name):
            if not re.fullmatch(r"gs://[a-z0-9][\w.-]+(/[^#?]*)?", str(name)):
                raise UserError(
                    f"Write {name} as gs://BUCKET/PATH, without # or ?, at which libraries cut it."
                )
            return cls(str(name).rstrip("/"))
        if str(name).startswith("gs:/"):
            raise UserError(f"{name} has lost a slash. Give a gs:// address as text, not as a Path.")
        return cls(str(user_path(name).resolve()))

    def __truediv__(self, part: object) -> "Place":
        return Place(f"{self.name}/{part}")

    def __str__(self) -> str:
        return self.name

    @property
    def path(self) -> Path | None:
        """None in a bucket."""
        return None if buckets.is_bucket(self.name) else Path(self.name)

    def read(self) -> bytes | None:
        """None if there is no such file."""
        if self.path:
            return self.path.read_bytes() if self.path.is_file() else None
        with self._bucket() as bucket, contextlib.suppress(FileNotFoundError):
            return bucket.cat_file(self.name)
        return None

    def write(self, content: bytes) -> None:
        """Replaces the file atomically."""
        if not self.path:
            with self._bucket() as bucket:
                bucket.pipe_file(self.name, content)
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.draft")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def is_file(self) -> bool:
        if self.path:
            return self.path.is_file()
        with self._bucket() as bucket:
            return bucket.isfile(self.name)

    def size(self) -> int:
        """A file's bytes."""
        if self.path:
            return self.path.stat().st_size
        with self._bucket() as bucket:
            return bucket.size(self.name)

    def children(self) -> list[str]:
        """The names in a folder. One that does not exist has none."""
        if self.path:
            return sorted(child.name for child in self.path.iterdir()) if self.path.is_dir() else []
        with self._bucket() as bucket, contextlib.suppress(FileNotFoundError):
            inside = (self._relative(key) for key in bucket.ls(self.name))
            return sorted({name.rstrip("/") for name in inside if name})
        return []

    def remove(self) -> None:
        """Removes a file, or a folder with all that it holds. It need not exist."""
        if not self.path:
            with self._bucket() as bucket:
                for key in bucket.find(self.name):
                    with contextlib.suppress(FileNotFoundError):
                        bucket.rm_file(key)
        elif self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    def files(self) -> dict[str, str]:
        """The files under a folder, each with a version that changes when it does."""
        if self.path:
            found = (file for file in self.path.rglob("*") if file.is_file())
            return {file.relative_to(self.path).as_posix(): str(file.stat().st_mtime_ns) for file in found}
        with self._bucket() as bucket:
            objects = bucket.find(self.name, detail=True)
            named = ((self._relative(key), about) for key, about in objects.items())
            return {name: about["generation"] for name, about in named if name and not name.endswith("/")}

    def copy_to(self, target: "Place", last: Sequence[str] = (), replace: bool = True) -> None:
        """Copies a folder over `target`. A local target appears whole or not at all.

        A bucket gets the files named in `last` after the others, and keeps what it had unless `replace`.
        """
        if self.path and target.path:
            link_tree(self.path, target.path)
        elif target.path:
            target.remove()
            scratch = Path(f"{target}.{uuid.uuid4().hex[:8]}.partial")
            self._copy_files(Place(str(scratch)), last)
            scratch.rename(target.path)
        else:
            if replace:
                target.remove()
            self._copy_files(target, last)

    def copy_file(self, target: "Place") -> None:
        """Copies a file into, out of or within a bucket."""
        if self.path:
            with target._bucket() as bucket:
                bucket.put_file(self.name, target.name)
        elif target.path:
            self._download(target.path)
        else:
            with self._bucket() as bucket:
                bucket.cp_file(self.name, target.name)

    def _copy_files(self, target: "Place", last: Sequence[str]) -> None:
        for name in sorted(self.files(), key=lambda name: name in last):
            (self / name).copy_file(target / name)

    def _download(self, target: Path) -> None:
        draft = target.with_name(f".{uuid.uuid4().hex}.draft")
        with self._bucket() as bucket:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                bucket.get_file(self.name, str(draft))
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    def _relative(self, key: str) -> str:
        """An object's name below this folder. fsspec's keys have the bucket, but no gs://."""
        return key[len(self.name) - len(buckets.PREFIX) + 1 :]

    @contextlib.contextmanager
    def _bucket(self) -> Iterator[Any]:
        with buckets.explained(self.name):
            yield buckets.filesystem()


class Mirror:
    """A local copy of a bucket's folder, in the cache. Its files are downloaded as they are asked for."""

    offline = None

    def __init__(self, name: str) -> None:
        self._place = Place.of(name)
        self._files = self._place.files()
        self.name = self._place.name
        self.folder = cache_folder("buckets") / key_of([name, self._files])

    def fetch(self, names: Sequence[str]) -> None:
        missing = [name for name in names if name in self._files and not (self.folder / name).is_file()]
        missing_bytes = sum((self._place / name).size() for name in missing)
        disk.require_download_space(self.name, missing_bytes, self.folder, "XDG_CACHE_HOME")
        for name in missing:
            (self._place / name).copy_file(Place(str(self.folder / name)))
