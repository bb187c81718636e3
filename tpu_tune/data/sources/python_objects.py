"""Lists, DataFrames and datasets as data. Each is cached as JSON Lines, and then read like any file."""

import datetime
import decimal
import hashlib
import json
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

_TABLE_ATTRIBUTES = ("as_numpy_iterator", "itertuples", "iter_rows", "to_batches", "features")
_LIKE_A_PATH = re.compile(r"(gs://|tfds:|hf:)\S+|\S+(\.(jsonl?|[ct]sv|parquet|txt|gz)|/)")


def with_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with the path of a cached file in place of each object under `data` and `eval_data`."""
    named = dict(settings)
    for key in setting_names(TrainSettings, reads="data"):
        value = settings.get(key)
        if value is not None and not isinstance(value, Sources):
            is_several = isinstance(value, list | tuple) and value and all(map(_is_source, value))
            named[key] = Sources(map(_path_of, value if is_several else [value]))
    return named


def is_table(value: Any) -> bool:
    """Whether it is a DataFrame or a data set. Iterating over one may give its columns, and not its rows."""
    return any(hasattr(value, name) for name in _TABLE_ATTRIBUTES)


def rows_of(table: Any) -> Iterator[dict[str, Any]]:
    """Each row's cells, as they would come from a file."""
    return (json.loads(_line(row, number)) for number, row in enumerate(_rows(table), start=1))


def own_batch_size(value: Any) -> int | None:
    """The size of a tf.data set's first batch of texts, if it is batched."""
    if not hasattr(value, "as_numpy_iterator"):
        return None
    element = next(value.as_numpy_iterator(), None)
    return _batch_size(_tensorflow_cells(element))


def label(name: str) -> str | None:
    """What messages call the file `name`, if it is the cached copy of an object."""
    path = Path(name)
    is_cached_object = path.parent.parent == cache_folder("rows") and path.is_file()
    return "the data given in Python" if is_cached_object else None


def write_rows(rows: Iterable[Any], path: Path) -> str:
    """Writes `rows` as JSON Lines, and returns the file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for number, row in enumerate(rows, start=1):
            line = _line(row, number)
            digest.update(line)
            file.write(line)
    return digest.hexdigest()


def _line(row: Any, number: int) -> bytes:
    cells = _cells(row)
    try:
        return json.dumps(dict(cells), default=as_json).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"Row {number} of the data cannot be used: {error}.") from None


def as_json(value: Any) -> Any:
    """The `default` of `json.dumps`, for bytes, dates, decimals and arrays."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}. Leave that column out, or make it text")


def _cells(row: Any) -> Mapping[str, Any]:
    """The columns of one item: a dict, a list of messages, a (prompt, response) pair or a text."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, list | tuple) and row:
        if all(isinstance(message, Mapping) and message.keys() & {"role", "from"} for message in row):
            return {"messages": row}
        if len(row) == 2 and all(isinstance(text, str) for text in row):
            return {"prompt": row[0], "response": row[1]}
    return {"text": row}


def _is_source(item: Any) -> bool:
    """Whether an item of a list is a whole source, and not one text or row."""
    if isinstance(item, str):
        return bool(_LIKE_A_PATH.fullmatch(item)) or (len(item) < 256 and os.path.exists(item))  # noqa: PTH110
    is_row = isinstance(item, Mapping | bytes) or "text" not in _cells(item)
    return isinstance(item, os.PathLike | Iterable) and not is_row


def _path_of(value: Any) -> str:
    """A path stays as it is. An object is written to a folder of the cache that is named by its digest."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    draft = cache_folder("rows") / uuid.uuid4().hex
    with whole_or_nothing(draft, is_private=True) as scratch:
        digest = write_rows(_rows(value), scratch / FILE)
    final = draft.with_name(digest)
    final.mkdir(0o700, exist_ok=True)
    (draft / FILE).replace(final / FILE)
    draft.rmdir()
    return str(final / FILE)


def _rows(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return _from_columns(value)
    if hasattr(value, "as_numpy_iterator"):  # tf.data
        return _from_tensorflow(value)
    if hasattr(value, "itertuples"):  # pandas
        names, cells = list(map(str, value.columns)), value.astype(object).where(value.notna(), None)
        return (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False, name=None))
    if hasattr(value, "iter_rows"):  # Polars
        return map(_from_arrow, value.iter_rows(named=True))
    if hasattr(value, "to_batches"):  # Arrow
        return (_from_arrow(row) for batch in value.to_batches() for row in batch.to_pylist())
    if hasattr(value, "features"):  # datasets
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
    """Replaces class numbers by their names. Both TFDS and datasets store -1 for no class."""
    names = {key: feature.names for key, feature in features.items() if getattr(feature, "names", None)}
    for row in rows:
        yield row | {key: names[key][row[key]] if row[key] not in (None, -1) else None for key in names}


def _from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    return {name: without_nulls(value) for name, value in row.items()}


def _from_columns(columns: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    if any(hasattr(column, "features") for column in columns.values()):
        raise UserError(f"The data has the splits {', '.join(columns)}. Give one, such as data['train'].")
    are_columns = all(hasattr(c, "__len__") and not isinstance(c, str) for c in columns.values())
    if not are_columns or len(set(map(len, columns.values()))) != 1:
        raise UserError(
            "A dict of data must hold columns of one length. To mix sources, list them and give data_weights."
        )
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def _from_tensorflow(dataset: Any) -> Iterator[Any]:
    if dataset.cardinality() == -1:
        raise UserError("The data set repeats for ever. Leave out its repeat(), and set epochs or steps.")
    for element in dataset.as_numpy_iterator():
        cells = _tensorflow_cells(element)
        yield from _from_columns(cells) if _batch_size(cells) is not None else [cells]


def _tensorflow_cells(element: Any) -> Mapping[str, Any]:
    if not isinstance(element, tuple):
        return element if isinstance(element, Mapping) else {"text": element}
    if len(element) == 2 and all(np.asarray(part).dtype.kind in "OS" for part in element):
        return {"prompt": element[0], "response": element[1]}
    raise UserError(
        "The data set gives tuples that are not a prompt and its response. Map it to texts, as with "
        "data.map(lambda text, label: text), or to dicts of columns."
    )


def _batch_size(cells: Mapping[str, Any]) -> int | None:
    texts = (cell for cell in cells.values() if isinstance(cell, np.ndarray) and cell.dtype == object)
    return next(map(len, texts), None)
