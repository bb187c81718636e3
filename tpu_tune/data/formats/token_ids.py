"""Rows that are tokenized already: their ids and labels."""

import numpy as np

from tpu_tune.data.formats.dataset_format import NO_LOSS, DatasetFormat
from tpu_tune.data.formats.unsupported_rows import check_media
from tpu_tune.data.readers.rows import Row


def read_ids(row: Row, data_format: DatasetFormat, vocab: int) -> tuple[list[int], list[int]]:
    """Ids and unshifted labels. Positions that an `attention_mask` marks as padding are left out."""
    for name in ("completion_mask", "assistant_masks"):
        if row.column(name) and not row.column("labels"):
            raise row.error(f"'{name}' would be ignored. Give 'labels' instead, with -100 for no loss.")
    check_media(row, data_format)
    ids = _integers(row, "input_ids")
    labelled = "labels" in data_format.columns or row.column("labels")
    labels = _integers(row, "labels") if labelled else ids
    mask = _integers(row, "attention_mask") if row.column("attention_mask") else [1] * len(ids)
    for name, values in (("labels", labels), ("attention_mask", mask)):
        if len(values) != len(ids):
            raise row.error(
                f"{len(ids)} input_ids but {len(values)} {name}. Give one for each id, unshifted."
            )
    for value in (*ids, *(label for label in labels if label != NO_LOSS)):
        if not 0 <= value < vocab:
            raise row.error(
                f"the id {value} is outside the model's vocabulary of {vocab}. Use its tokenizer."
            )
    real = [index for index, is_real in enumerate(mask) if is_real]
    return [ids[index] for index in real], [labels[index] for index in real]


def _integers(row: Row, name: str) -> list[int]:
    values = row.cell(name)
    if not isinstance(values, list) or not all(type(value) is int for value in values):
        raise row.error(f"'{name}' must be a JSON list of whole numbers.")
    return values


def last_answer(labels: np.ndarray) -> slice | None:
    """The last run of trained tokens, if any follows a prompt."""
    is_trained = labels != NO_LOSS
    starts = 1 + np.flatnonzero(is_trained[1:] & ~is_trained[:-1])
    if not len(starts):
        return None
    first = int(starts[-1])
    return slice(first, first + int(np.argmin(np.append(is_trained[first:], False))))
