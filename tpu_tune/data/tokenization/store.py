"""A source's tokens in the cache: flat arrays that are memory-mapped, and a note of how they were made."""

import array
import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpu_tune.data.formats.dataset_format import NO_LOSS
from tpu_tune.data.tokenization.encoders import Encoded
from tpu_tune.storage import manifests
from tpu_tune.storage.files import read_json, write_json
from tpu_tune.storage.folders import key_of

_INDEX = np.dtype([(name, "=i8") for name in ("end", "targets", "row", "file", "line")])
_ARRAYS = {"ids": "i", "labels": "i", "index": "q"}


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held = {name: array.array(kind) for name, kind in _ARRAYS.items()}
        self._open: list[int] = []  # The index entry of the last example, which may go on.
        self.tokens = 0

    def add(self, encoded: Encoded, row: int, file: int, line: int) -> None:
        ids, labels, is_continued = encoded
        self.tokens += len(ids)
        self._held["ids"].fromlist(ids)
        if is_continued and self._open:
            self._open[:2] = self.tokens, self._open[1] + len(ids)
            return
        targets = max(len(ids) - 1, 0)
        if labels:
            self._held["labels"].fromlist(labels)
            targets -= labels.count(NO_LOSS) - (labels[0] == NO_LOSS)
        self._held["index"].fromlist(self._open)
        self._open = [self.tokens, targets, row, file, line]

    def flush(self) -> None:
        for name, held in self._held.items():
            with (self._folder / name).open("ab") as file:
                held.tofile(file)
            del held[:]

    def finish(self, about: dict[str, Any]) -> None:
        self._held["index"].fromlist(self._open)
        self.flush()
        write_json(self._folder / "about.json", about)


class Store:
    """`index` has each example's `end` in the arrays, and its count of `targets`.

    It also has the number of the `row` that gave the example, and that row's `file` and `line`.
    """

    def __init__(self, folder: Path) -> None:
        self.key = key_of(manifests.digests_of(folder))
        """Names the content, so that nothing remembered of it outlives a rebuild that gives other tokens."""
        self.about = read_json(folder / "about.json")
        self.rows_digest: str = self.about["rows_digest"]
        """Names the rows that the tokens were made from, however they were tokenized."""
        self.start: list[int] = self.about["start"]
        """The ids that the tokenizer puts in front of a text. Chats and token ids have none."""
        self._maps: list[mmap.mmap] = []
        self.index = self._mapped(folder / "index", _INDEX)
        self.ids = self._mapped(folder / "ids", np.dtype(np.int32))
        labels = self._mapped(folder / "labels", self.ids.dtype)
        self.labels = labels if len(labels) else self.ids

    def _mapped(self, path: Path, dtype: np.dtype) -> np.ndarray:
        if not path.stat().st_size:
            return np.zeros(0, dtype)
        with path.open("rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.frombuffer(self._maps[-1], dtype)

    @contextlib.contextmanager
    def passing_through(self) -> Iterator[None]:
        """What is read inside does not stay in this process's memory."""
        yield
        for mapped in self._maps:
            mapped.madvise(mmap.MADV_DONTNEED)
