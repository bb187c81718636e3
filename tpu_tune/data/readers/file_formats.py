"""Picks a file's reader: by its suffix, or for a .txt file by its content."""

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
from tpu_tune.data.readers.data_file import JSON, TABLES, WORKBOOKS, DataFile, decoded, decompressed
from tpu_tune.data.readers.rows import BadRow, ReadOptions, Row
from tpu_tune.errors import UserError

_SAMPLE_CHARACTERS = 2**16
_JSON_ROW = re.compile(r'\s*(\[\s*)?(?=\{\s*"[^"\n]*"\s*:)')
_LIKE_A_NAME = re.compile(r"[^\W\d][\w ()/#-]{0,39}")


def read(
    file: DataFile, raw: IO[bytes], options: ReadOptions, is_document: bool = False
) -> Iterator[Row | BadRow]:
    stream = decompressed(raw)
    if file.suffix == ".parquet":
        yield from table_rows.read_parquet(file, stream)
    elif file.suffix in WORKBOOKS:
        yield from workbooks.read(file, stream, options)
    else:
        with decoded(file, stream, options.encoding) as text:
            if is_document:
                yield from text_files.read(file, text, options)
            elif file.suffix in JSON:
                yield from json_rows.read(file, text, options)
            else:
                yield from table_rows.read_csv(file, text, options)


def first_rows(file: DataFile, options: ReadOptions, count: int) -> list[Row]:
    """The good rows among a table's first `count`. Errors are left for when the table is really read."""
    rows = []
    with contextlib.suppress(UserError), file.raw() as raw:
        for row in itertools.islice(read(file, raw, options), count):
            if isinstance(row, Row):
                rows.append(row)
    return rows


def sniff_txt(file: DataFile, options: ReadOptions) -> DataFile:
    """`file`, with its `format` set if this .txt file holds JSON rows or a table, as editors and Excel save
    them.
    """
    with file.raw() as raw, decoded(file, decompressed(raw), options.encoding) as text:
        sample = text.read(_SAMPLE_CHARACTERS)
        is_utf16 = text.encoding == "utf-16"
    inner = PurePosixPath(file.relative.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    if inner in TABLES and inner not in (".parquet", *WORKBOOKS):
        return dataclasses.replace(file, format=inner)
    if _is_json(sample):
        return dataclasses.replace(file, format=".jsonl")
    for delimiter in "\t,;":
        if _is_table(sample, delimiter, options, is_utf16):
            return dataclasses.replace(file, format=".tsv" if delimiter == "\t" else ".csv")
    return file


def _is_json(sample: str) -> bool:
    """Whether `sample` starts with a JSON object that is not followed by prose."""
    start = _JSON_ROW.match(sample)
    if not start:
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(sample, start.end())
    except (ValueError, RecursionError):
        return True  # The row is longer than the sample, or has a fault that its reader will report.
    return sample[end:].lstrip()[:1] in ("", "{", ",", "]", "\ufeff")


def _is_table(sample: str, delimiter: str, options: ReadOptions, is_utf16: bool) -> bool:
    """Whether `sample` has a header of known column names, above rows with as many cells.

    Excel's "Unicode Text" is UTF-16 with tabs, and there any names will do.
    """
    try:
        records = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        top = [cells for cells in itertools.islice(records, 20) if any(map(str.strip, cells))]
    except csv.Error:
        return False
    for number, names in enumerate(top[:-1]):
        named = list(filter(str.strip, names))
        if len(named) < 2 or not all(_LIKE_A_NAME.fullmatch(name.strip()) for name in named):
            continue
        same_width = [len(cells) == len(names) for cells in top[number + 1 :]]
        if delimiter != "\t":  # Prose has commas too, so this takes more evidence.
            are_mostly_rows = same_width[0] and 2 * sum(same_width) >= len(same_width)
            return number == 0 and options.is_header(names) and are_mostly_rows
        if options.is_header(names):
            return same_width[0]
        return is_utf16 and all(same_width)
    return False
