"""Which reader a file gets."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from tpu_tune.data.readers import json_rows, table_rows, text_files, workbooks
from tpu_tune.data.readers.data_file import JSON, TABLES, WORKBOOKS, File, decoded, unpacked
from tpu_tune.data.readers.rows import BadRow, Reading, Row
from tpu_tune.errors import UserError

_SAMPLE = 2**16
_JSON_ROW = re.compile(r'\s*(\[\s*)?(?=\{\s*"[^"\n]*"\s*:)')
_LIKE_A_NAME = re.compile(r"[^\W\d][\w ()/#-]{0,39}")


def read(file: File, raw: IO[bytes], reading: Reading, is_document: bool = False) -> Iterator[Row | BadRow]:
    stream = unpacked(raw)
    if file.suffix == ".parquet":
        yield from table_rows.read_parquet(file, stream)
    elif file.suffix in WORKBOOKS:
        yield from workbooks.read(file, stream, reading)
    else:
        tables = json_rows.read if file.suffix in JSON else table_rows.read_csv
        with decoded(file, stream, reading.encoding) as text:
            yield from (text_files.read if is_document else tables)(file, text, reading)


def first_rows(file: File, reading: Reading, count: int) -> list[Row]:
    """The good ones among a table's first `count` rows. What is wrong with it shows once it is used."""
    rows = []
    with contextlib.suppress(UserError), file.raw() as raw:
        for row in itertools.islice(read(file, raw, reading), count):
            if isinstance(row, Row):
                rows.append(row)
    return rows


def by_content(file: File, reading: Reading) -> File:
    """A .txt file, with the format of the rows that it holds, if any. Editors and Excel save rows so."""
    with file.raw() as raw, decoded(file, unpacked(raw), reading.encoding) as text:
        sample = text.read(_SAMPLE)
        is_like_excels = getattr(text, "encoding", None) == "utf-16"
    inner = PurePosixPath(file.relative.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    if inner in TABLES and inner not in (".parquet", *WORKBOOKS):
        return dataclasses.replace(file, format=inner)
    if _is_json(sample):
        return dataclasses.replace(file, format=".jsonl")
    for delimiter in "\t,;":
        if _is_table(sample, delimiter, reading, is_like_excels):
            return dataclasses.replace(file, format=".tsv" if delimiter == "\t" else ".csv")
    return file


def _is_json(sample: str) -> bool:
    """Whether it starts with an object that no prose follows."""
    start = _JSON_ROW.match(sample)
    if not start:
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(sample, start.end())
    except (
        ValueError,
        RecursionError,
    ):  # The row is longer than the sample, or its reader will name a fault.
        return True
    return sample[end:].lstrip()[:1] in ("", "{", ",", "]", "\ufeff")


def _is_table(sample: str, delimiter: str, reading: Reading, is_like_excels: bool) -> bool:
    """Whether known names of columns stand over rows of their width.

    Excel's "Unicode Text" is UTF-16 with tabs, and there any names will do."""
    try:
        records = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        top = [cells for cells in itertools.islice(records, 20) if any(map(str.strip, cells))]
    except csv.Error:
        return False
    for number, names in enumerate(top[:-1]):
        named = list(filter(str.strip, names))
        if len(named) < 2 or not all(_LIKE_A_NAME.fullmatch(name.strip()) for name in named):
            continue
        widths = [len(cells) == len(names) for cells in top[number + 1 :]]
        if delimiter == "\t":
            return widths[0] if reading.is_header(names) else is_like_excels and all(widths)
        return number == 0 and reading.is_header(names) and widths[0] and 2 * sum(widths) >= len(widths)
    return False
