"""Streams the rows of an Excel workbook's sheets. Each cell is the text that it shows. No formula is run."""

import contextlib
import dataclasses
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from tpu_tune.compat import private_apis
from tpu_tune.console.display import byte_size
from tpu_tune.data.readers import cell_formats, headers
from tpu_tune.data.readers.data_file import File
from tpu_tune.data.readers.rows import Reading, Row, Unusable
from tpu_tune.errors import UserError

SIZE_LIMIT = 2**28
"""Bytes, once unpacked. A workbook's texts are all held in memory."""
_ROW_LIMIT = 2**20
"""Excel's own."""

_FORMULA = re.compile(rb"<(\w+:)?f[ >/]")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell ref=["']([A-Z]{1,3})(\d+):[A-Z]+(\d+)""")
_ESCAPED = re.compile(r"_x(00[01][0-9A-F])_")
"""How a workbook holds a control character, such as the first half of a Windows line end."""
_NOT_CALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


def sheets(file: File) -> tuple[list[File], list[str]]:
    """Each visible sheet as a file of its own, and the names of the hidden ones."""
    with file.raw() as stream, _opened(file, stream) as reader:
        states = reader.sheet_states()
    visible = [name for name, state in states if state == "visible"]
    hidden = [name for name, state in states if state != "visible"]
    found = [dataclasses.replace(file, sheet=name, label=f"{file.label}, sheet '{name}'") for name in visible]
    return found, hidden


def read(file: File, stream: IO[bytes], reading: Reading) -> Iterator[Row]:
    from openpyxl.utils import get_column_letter

    lines = _lines(file, stream)
    top = list(itertools.islice(lines, headers.TITLE_LINES))
    above = headers.find(file, top, reading)
    header = None
    for number, cells in enumerate(itertools.chain(top[above:], lines), start=above + 1):
        if headers.is_blank(cells):
            continue
        if header is None:
            header = headers.Header(file, number, cells, top[:above])
        elif header.takes(number, cells):
            reading.note(file, number, "repeated header line(s) passed over")
        else:
            named = {}
            for column, (name, cell) in enumerate(itertools.zip_longest(header.names, cells, fillvalue="")):
                if name.strip():
                    named[name] = cell
                elif cell.strip():
                    named[f"column {get_column_letter(column + 1)}"] = cell
            yield Row(file, number, named)


@contextlib.contextmanager
def _opened(file: File, stream: IO[bytes], with_formulas: bool = False) -> Iterator[Any]:
    try:
        size = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
        if size > SIZE_LIMIT:  # zipfile gives no more of a member than it declares.
            raise UserError(
                f"{file.label} unpacks to {byte_size(size)}, which is over the limit of "
                f"{byte_size(SIZE_LIMIT)}. Save it as CSV."
            )
        yield private_apis.ExcelParts(stream, with_formulas)
    except UserError:
        raise
    except Exception as error:  # A damaged workbook raises whatever its XML happens to cause.
        raise UserError(
            f"{file.label} is not a whole Excel workbook, or has a password ({type(error).__name__}). "
            "Save it again as .xlsx, without one."
        ) from None


def _lines(file: File, stream: IO[bytes]) -> Iterator[list[str]]:
    """Each row's texts, to the last that is not blank. Rows that were merged each have the merged text."""
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(_opened(file, stream))
        rows = _rows(reader, file)
        has_formulas, merged = _formulas_and_merges(reader, file.sheet)
        is_calculated = not _NOT_CALCULATED.search(reader.workbook_xml())
        if has_formulas:
            pairs = zip(rows, _rows(stack.enter_context(_opened(file, stream, True)), file), strict=True)
        else:
            pairs = zip(*itertools.tee(rows), strict=True)
        carried: dict[int, tuple[int, str]] = {}
        for number, (cells, written) in enumerate(pairs, start=1):
            texts = {
                cell.column: _text(cell, source.data_type == "f", is_calculated)
                for cell, source in zip(cells, written, strict=True)
                if source.value is not None
            }
            carried = {column: (last, text) for column, (last, text) in carried.items() if last >= number}
            carried |= {column: (last, texts.get(column, "")) for column, last in merged.get(number, ())}
            texts |= {column: text for column, (_, text) in carried.items()}
            width = max((column for column, text in texts.items() if text.strip()), default=0)
            yield [texts.get(column, "") for column in range(1, width + 1)]


def _formulas_and_merges(reader: Any, name: str) -> tuple[bool, dict[int, list[tuple[int, int]]]]:
    """Whether a sheet has formulas, and the column and last row of the merged cells that start in each row.

    openpyxl tells neither while it streams."""
    from openpyxl.utils import column_index_from_string

    xml, merged = reader.sheet_xml(name), dict[int, list[tuple[int, int]]]()
    for column, first, last in _MERGED.findall(xml):
        merged.setdefault(int(first), []).append((column_index_from_string(column.decode()), int(last)))
    return bool(_FORMULA.search(xml)), merged


def _rows(reader: Any, file: File) -> Iterator[Any]:
    with warnings.catch_warnings(action="ignore"):  # They are about styles and what saving would lose.
        sheet = reader.load()[file.sheet]
    sheet.reset_dimensions()  # Some programs declare too few rows, and some all that there could be.
    return _up_to_the_limit(sheet.iter_rows(), file)


def _up_to_the_limit(rows: Iterator[Any], file: File) -> Iterator[Any]:
    for number in itertools.count(1):
        with warnings.catch_warnings(action="ignore"):
            row = next(rows, None)
        if row is None:
            return
        if number > _ROW_LIMIT:
            raise UserError(f"{file.label} is over the limit of {_ROW_LIMIT:,} rows. Save it as CSV.")
        yield row


def _text(cell: Any, is_formula: bool, is_calculated: bool) -> str:
    value = cell.value
    # Programs that do not calculate leave no result, or a 0 and a request to calculate.
    has_no_result = cell.data_type == "n" and (value is None or (value == 0 and not is_calculated))
    if is_formula and has_no_result:
        problem = "has a formula with no stored result. Open the file in a spreadsheet program, and save it."
        return Unusable("=", f"cell {cell.coordinate} {problem}")
    if cell.data_type == "e":
        return Unusable(str(value), f"cell {cell.coordinate} shows the error {value}. Correct it.")
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    code = cell.number_format.replace(")_(", ");_(")  # openpyxl's accounting format lacks semicolons.
    try:
        return cell_formats.shown(value, code)
    except cell_formats.UnknownFormat:
        problem = f"has the format {code}, which cannot be shown here. Save the sheet as CSV."
        return Unusable(str(value), f"cell {cell.coordinate} {problem}")
