"""Data that is given in Python. It is written to the cache as JSON Lines, and then read like any file."""

import datetime
import decimal
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tpu_tune.config.fields import setting_names
from tpu_tune.config.settings import TrainSettings
from tpu_tune.config.values import Sources
from tpu_tune.data.readers.table_rows import without_nulls
from tpu_tune.errors import UserError
from tpu_tune.storage.folders import cache_folder, whole_or_nothing

FILE = "rows.jsonl"

_LIKE_A_NAME = re.compile(r"(gs://|tfds:|hf:)\S+|\S+(\.(jsonl?|[ct]sv|parquet|txt|gz)|/)")


def with_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with a name in place of each object under `data` and `eval_data`."""
    named = dict(settings)
    for key in setting_names(TrainSettings, reads="data"):
        value = settings.get(key)
        if value is not None and not isinstance(value, Sources):
            is_several = isinstance(value, list | tuple) and value and all(map(_is_source, value))
            named[key] = Sources(map(_name, value if is_several else [value]))
    return named


def label(name: str) -> str | None:
    """What to call `name` in messages, if it is an object's."""
    path = Path(name)
    return (
        "the data given in Python" if path.parent.parent == cache_folder("rows") and path.is_file() else None
    )


def write_rows(rows: Iterable[Any], path: Path) -> str:
    """Gives the file's digest."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for number, row in enumerate(rows, start=1):
            cells = _cells(row)
            try:
                line = json.dumps(dict(cells), default=as_json).encode() + b"\n"
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"Row {number} of the data cannot be used: {error}.") from None
            digest.update(line)
            file.write(line)
    return digest.hexdigest()


def as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}. Leave that column out, or make it text")


def _cells(row: Any) -> Mapping[str, Any]:
    if (
        isinstance(row, list | tuple)
        and row
        and all(isinstance(m, Mapping) and m.keys() & {"role", "from"} for m in row)
    ):
        return {"messages": row}
    if isinstance(row, list | tuple) and len(row) == 2 and all(isinstance(text, str) for text in row):
        return {"prompt": row[0], "response": row[1]}
    return row if isinstance(row, Mapping) else {"text": row}


def _is_source(item: Any) -> bool:
    """Tells the items of a list of sources from those of a list of texts or rows."""
    if isinstance(item, str):
        return bool(_LIKE_A_NAME.fullmatch(item)) or (len(item) < 256 and os.path.exists(item))  # noqa: PTH110
    is_row = isinstance(item, Mapping | bytes) or "text" not in _cells(item)
    return isinstance(item, os.PathLike | Iterable) and not is_row


def _name(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    with whole_or_nothing(folder := cache_folder("rows") / uuid.uuid4().hex, is_private=True) as scratch:
        digest = write_rows(_rows(value), scratch / FILE)
    (final := folder.with_name(digest)).mkdir(0o700, exist_ok=True)
    (folder / FILE).replace(final / FILE)
    folder.rmdir()
    return str(final / FILE)


def _rows(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return _from_columns(value)
    if hasattr(value, "as_numpy_iterator"):
        return _from_tensorflow(value)
    if hasattr(value, "itertuples"):  # pandas
        names, cells = list(map(str, value.columns)), value.astype(object).where(value.notna(), None)
        return (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False, name=None))
    if hasattr(value, "iter_rows"):  # Polars
        return map(_from_arrow, value.iter_rows(named=True))
    if hasattr(value, "to_batches"):
        return (_from_arrow(row) for batch in value.to_batches() for row in batch.to_pylist())
    if hasattr(value, "features"):
        return from_datasets(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes | set):
        return value
    if hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, bytes):
        return (value[index] for index in range(len(value)))
    raise UserError(
        f"Data cannot be a {type(value).__name__}. Give a path, a list, a DataFrame or a data set."
    )


def from_datasets(dataset: Any) -> Iterator[dict[str, Any]]:
    return with_class_names(map(_from_arrow, dataset), dataset.features or {})


def with_class_names(rows: Iterable[dict[str, Any]], features: Any) -> Iterator[dict[str, Any]]:
    """Both TFDS and datasets store a class as a number, and -1 for none."""
    names = {key: feature.names for key, feature in features.items() if getattr(feature, "names", None)}
    for row in rows:
        yield row | {key: names[key][row[key]] if row[key] not in (None, -1) else None for key in names}


def _from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    return {name: without_nulls(value) for name, value in row.items()}


def _from_columns(columns: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    if any(hasattr(column, "features") for column in columns.values()):
        raise UserError(f"The data has the splits {', '.join(columns)}. Give one, such as data['train'].")
    lengths = {
        len(c) if hasattr(c, "__len__") and not isinstance(c, str) else math.nan for c in columns.values()
    }
    if len(lengths) != 1 or math.nan in lengths:
        raise UserError(
            "A dict of data must hold columns of one length. To mix sources, list them and give data_weights."
        )
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def _from_tensorflow(dataset: Any) -> Iterator[Any]:
    if dataset.cardinality() == -1:
        raise UserError("The data set repeats for ever. Leave out its repeat(), and set epochs or steps.")
    for element in dataset.as_numpy_iterator():
        cells = element if isinstance(element, Mapping) else {"text": element}
        is_batch = any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in cells.values())
        yield from _from_columns(cells) if is_batch else [cells]
