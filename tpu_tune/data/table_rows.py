"""Streams the rows of CSV, TSV and Parquet files."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from tpu_tune.data.opening import ROW_LIMIT, TOO_LONG, File, unreadable
from tpu_tune.data.rows import BadRow, Reading, Row, plain_name
from tpu_tune.errors import UserError

_TITLE_LINES = 20
_SAMPLE_LINES = 5000


def read_csv(file: File, text: IO[str], reading: Reading) -> Iterator[Row | BadRow]:
    """Every cell stays text. The header decides between commas, semicolons and tabs."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    lines = _lines(file, text)
    top = list(itertools.islice(lines, _TITLE_LINES))
    if not any(map(str.strip, top)):
        top += itertools.islice(filter(str.strip, lines), 1)
    above, delimiter = _find_header(file, top, reading)
    padded = delimiter != "\t" and f"{delimiter} " in "".join(top[above : above + 1])
    top += itertools.islice(lines, _SAMPLE_LINES if delimiter == "\t" else 0)
    quoting: Any = (
        csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quotes(top[above:]) else csv.QUOTE_MINIMAL
    )
    reader = csv.reader(
        itertools.chain(top[above:], lines),
        delimiter=delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=padded,
    )
    header: list[str] = []
    line = above + 1
    try:
        for cells in reader:
            joined = "".join(cells)
            if found := unreadable(joined, reading.encoding):
                if not header:
                    raise UserError(f"{file.place(line)}: {found[1]}")
                yield BadRow(file, line + found[0], found[1])
            elif not joined.strip():
                pass
            elif not header:
                header = cells
                named = [plain_name(name) for name in header if name.strip()]
                if len(set(named)) < len(named):
                    raise UserError(f"{file.place(line)}: two columns have the same name. Rename one.")
            elif len(cells) != len(header) or (cells[-1].strip() and not header[-1].strip()):
                yield BadRow(
                    file,
                    line,
                    f"{len(cells)} cells under a header of {len(named)}. The first line must name the "
                    f"columns, and a cell that holds {delimiter!r} needs double quotes.",
                )
            else:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    reading.note(
                        file, line, "row(s) in which double quotes join several lines and their tabs"
                    )
                yield Row(file, line, dict(zip(header, cells, strict=True)))
            line = above + reader.line_num + 1
    except csv.Error as error:  # An open quote swallows the rows after it, so this cannot be skipped.
        problem = TOO_LONG if "field limit" in str(error) else f"bad CSV ({error})."
        raise UserError(f"{file.place(line)}: {problem} Check the double quotes there.") from None


def _has_bare_quotes(lines: list[str]) -> bool:
    """Spreadsheets quote a TSV's cells, and programs often do not. Text after a closing quote shows that."""
    try:
        collections.deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _lines(file: File, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(ROW_LIMIT + 1), ""), start=1):
        if len(line) > ROW_LIMIT:
            raise UserError(f"{file.place(number)}: {TOO_LONG}")
        yield line


def _find_header(file: File, top: list[str], reading: Reading) -> tuple[int, str]:
    """How many lines stand above the header, and its delimiter."""
    declared = re.fullmatch(r"sep=(.)\n", top[0]) if top else None  # Excel's way to name the delimiter.
    choices = declared[1] if declared else "\t" if file.suffix == ".tsv" else ",;\t"
    delimiters = {
        number: max(choices, key=line.count)
        for number, line in enumerate(top)
        if line.strip(f"{choices} \n") and not (declared and number == 0)
    }
    first = min(delimiters, default=0)
    for number, delimiter in delimiters.items():
        names = _cells(top[number], delimiter)
        if not reading.is_header(names):
            continue
        # A title does not fill the table's width. A header that we do not recognize would.
        titles = [_cells(top[n], delimiter) for n in delimiters if n < number]
        if all(len(cells) < len(names) or not cells[-1].strip() for cells in titles) or not top[
            number - 1
        ].strip(f"{choices} \n"):
            for title in range(first, number):
                if title in delimiters:
                    reading.note(file, title + 1, "line(s) above the header passed over")
            return number, delimiter
    return first, delimiters.get(first, choices[0])


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def read_parquet(file: File, stream: IO[bytes]) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(256)
        for number, cells in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield Row(file, number, {name: without_nulls(value) for name, value in cells.items()})
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{file.label} is not a whole Parquet file: {error}. Copy it again.") from None


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(inner) for inner in value]
    return value
