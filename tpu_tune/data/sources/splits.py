"""Keeps the train split apart from the test and validation splits, by the names and contents of files."""

import re
from collections.abc import Sequence

from tpu_tune.data.readers.data_file import TABLES, DataFile
from tpu_tune.data.readers.rows import listed
from tpu_tune.errors import UserError

_HELD_OUT = {"test", "testing", "testset", "val", "valid", "validation", "dev", "eval", "evaluation"}
_HELD_OUT |= {"heldout", "holdout"}
_TRAINING = {"train", "training", "trainset"}

_SUFFIXES = re.compile(f"({'|'.join(map(re.escape, (*TABLES, '.txt', '.md', '.gz')))})+$")
_SHARD = re.compile(r"(?<=\d)[_-]of[_-](?=\d)|(?<![a-z\d])[a-f\d]{8,}(?![a-z\d])")
_WORD = re.compile(r"h[eo]ld[ _-]?out|[^\W\d_]+")
_FILLERS = {"set", "data", "split", "part", "shard"}

_Path = tuple[tuple[str, ...], ...]
"""The words of each folder's name, of the file's, and of the sheet's."""


def without_copies(files: list[DataFile], held_out: Sequence[DataFile]) -> list[DataFile]:
    """`files`, except those with the same content as a held-out file."""
    urls = {file.url for file in held_out}
    others = [file for file in files if file.url not in urls]
    sizes = {file.size for file in others} & {file.size for file in held_out}
    digests = {file.digest() for file in held_out if file.size in sizes}
    return [file for file in others if file.size not in sizes or file.digest() not in digests]


def can_have_splits(texts: list[DataFile]) -> bool:
    """Whether `texts` are a corpus such as train.txt and test.txt. The tests of a code base are no split."""
    plain = [file for file in texts if file.suffix == ".txt"]
    return 2 * len(plain) > len(texts) and "training" in _splits(plain).values()


def of_one_split(name: str, files: list[DataFile], is_for_training: bool) -> list[DataFile]:
    """The files to read, which all belong to one split.

    For training, that is the train split. Otherwise a mix of splits is refused.
    """
    splits = _splits(files)
    held = [file for file in files if splits[file] == "held out"]
    rest = [file for file in files if splits[file] != "held out"]
    if not held or not rest:
        return files
    if is_for_training and all(splits[file] == "training" for file in rest):
        return rest
    if held[0].url == rest[0].url:
        raise UserError(
            f"{name} mixes splits: it has the sheet '{held[0].sheet}' beside '{rest[0].sheet}'. Save each "
            "split as a workbook of its own."
        )
    raise UserError(
        f"{name} mixes splits: it has {listed([file.title for file in held[:3]])} beside {rest[0].title}. "
        "Name the files of one split, with a path or a glob such as 'folder/train*', or hold the others out "
        "with --eval-data. To read them all, give each split as a source of its own."
    )


def _splits(files: list[DataFile]) -> dict[DataFile, str | None]:
    """ "training", "held out" or None for each file.

    A word names a split if it is a whole name, or all that tells two names apart, as in qa_train and qa_test.
    """
    paths = {file: _words(file) for file in files}
    starts = {path[:end] for path in paths.values() for end in range(1, len(path) + 1)}

    def has_sibling(start: _Path, own: set[str], others: set[str]) -> bool:
        folders, name = start[:-1], start[-1]
        places = [place for place, word in enumerate(name) if word in own]
        swapped = ((*name[:place], other, *name[place + 1 :]) for place in places for other in others)
        return any((*folders, sibling) in starts for sibling in swapped)

    def split_of(path: _Path) -> str | None:
        for end in range(len(path), 0, -1):  # In train/test.jsonl, the last name counts.
            name = " ".join(path[end - 1])
            if name in _HELD_OUT or has_sibling(path[:end], _HELD_OUT, _TRAINING):
                return "held out"
            if name in _TRAINING or has_sibling(path[:end], _TRAINING, _HELD_OUT):
                return "training"
        return None

    return {file: split_of(path) for file, path in paths.items()}


def _words(file: DataFile) -> _Path:
    """The words of a file's path, without suffixes, shard numbers and hashes."""
    names = [*_SUFFIXES.sub("", file.relative.lower()).split("/"), file.sheet.lower()]
    found = (_WORD.findall(_SHARD.sub(" ", name)) for name in names)
    return tuple(tuple(re.sub("[ _-]", "", w) for w in words if w not in _FILLERS) for words in found)
