"""Keeps the files that are meant for evaluation apart from those for training."""

import re
from collections.abc import Sequence

from tpu_tune.data.opening import File
from tpu_tune.data.rows import listed
from tpu_tune.errors import UserError

_HELD_OUT = re.compile(
    r"(?<![a-z])(test(ing|set)?|val(id|idation)?|dev|eval(uation)?|h[eo]ld[ _-]?out)(?![a-z])", re.IGNORECASE
)
_TRAINING = re.compile(r"(?<![a-z])train(ing|set)?(?![a-z])", re.IGNORECASE)


def without_copies(files: list[File], held_out: Sequence[File]) -> list[File]:
    """`files`, less those with the content of one that is held out, under whatever path."""
    urls = {file.url for file in held_out}
    others = [file for file in files if file.url not in urls]
    sizes = {file.size for file in others} & {file.size for file in held_out}
    digests = {file.digest() for file in held_out if file.size in sizes}
    return [file for file in others if file.size not in sizes or file.digest() not in digests]


def can_have_splits(texts: list[File]) -> bool:
    """A corpus may have train.txt and test.txt. The tests in a folder of code are no split."""
    plain = [file for file in texts if file.suffix == ".txt"]
    return 2 * len(plain) > len(texts) and any(_TRAINING.search(file.relative) for file in plain)


def of_one_split(name: str, files: list[File], is_for_training: bool) -> list[File]:
    """Files and sheets whose names put them into different splits are never read together."""
    held = [file for file in files if _is_held_out(file)]
    rest = [file for file in files if not _is_held_out(file)]
    if not held or not rest:
        return files
    if is_for_training and all(_TRAINING.search(file.title) for file in rest):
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


def _is_held_out(file: File) -> bool:
    """In eval_tasks/train.jsonl and train/test.jsonl, the last word that names a split counts."""
    held, training = (
        [found.start() for found in words.finditer(file.title)] for words in (_HELD_OUT, _TRAINING)
    )
    return max(held, default=-1) > max(training, default=-1)
