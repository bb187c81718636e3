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
from tpu_tune.data.readers.data_file import DataFile
from tpu_tune.data.readers.rows import ReadOptions, Row, UnusableCell
from tpu_tune.errors import UserError

SIZE_LIMIT = 2**28
"""Bytes, once unpacked. A workbook's texts are all held in memory."""
_ROW_LIMIT = 2**20
"""Excel's own limit on the rows of a sheet."""

_FORMULA = re.compile(rb"<(\w+:)?f[ >/]")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell ref=["']([A-Z]{1,3})(\d+):[A-Z]+(\d+)""")
_ESCAPED = re.compile(r"_x(00[01][0-9A-F])_")
"""How a workbook holds a control character, such as the first half of a Windows line end."""
_NOT_CALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


def sheets(file: DataFile) -> tuple[list[DataFile], list[str]]:
    """Each visible sheet as a file of its own, and the names of the hidden ones."""
    with file.raw() as stream, _opened(file, stream) as reader:
        states = reader.sheet_states()
    visible = [name for name, state in states if state == "visible"]
    hidden = [name for name, state in states if state != "visible"]
    found = [dataclasses.replace(file, sheet=name, label=f"{file.label}, sheet '{name}'") for name in visible]
    return found, hidden


def read(file: DataFile, stream: IO[bytes], options: ReadOptions) -> Iterator[Row]:
    from openpyxl.utils import get_column_letter

    lines = _row_texts(file, stream)
    top = list(itertools.islice(lines, headers.TITLE_LINES))
    above = headers.find(file, top, options)
    header = None
    for number, cells in enumerate(itertools.chain(top[above:], lines), start=above + 1):
        if headers.is_blank(cells):
            continue
        if header is None:
            header = headers.TableHeader(file, number, cells, top[:above])
        elif header.is_repeated_by(number, cells):
            options.note(file, number, "repeated header line(s) passed over")
        else:
            named = {}
            for column, (name, cell) in enumerate(itertools.zip_longest(header.names, cells, fillvalue="")):
                if name.strip():
                    named[name] = cell
                elif cell.strip():
                    named[f"column {get_column_letter(column + 1)}"] = cell
            yield Row(file, number, named)


@contextlib.contextmanager
def _opened(file: DataFile, stream: IO[bytes], with_formulas: bool = False) -> Iterator[Any]:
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


def _row_texts(file: DataFile, stream: IO[bytes]) -> Iterator[list[str]]:
    """The texts of each row's cells, up to its last that is not blank. A merged cell repeats in each row."""
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(_opened(file, stream))
        rows = _sheet_rows(reader, file)
        has_formulas, merged = _formulas_and_merges(reader, file.sheet)
        is_calculated = not _NOT_CALCULATED.search(reader.workbook_xml())
        if has_formulas:  # openpyxl gives either results or formulas, so the sheet is read twice.
            pairs = zip(
                rows, _sheet_rows(stack.enter_context(_opened(file, stream, True)), file), strict=True
            )
        else:
            pairs = zip(*itertools.tee(rows), strict=True)
        open_merges: dict[int, tuple[int, str]] = {}  # By column: the merge's last row, and its text.
        for number, (cells, formulas) in enumerate(pairs, start=1):
            texts = {
                cell.column: _cell_text(cell, source.data_type == "f", is_calculated)
                for cell, source in zip(cells, formulas, strict=True)
                if source.value is not None
            }
            open_merges = {
                column: (last, text) for column, (last, text) in open_merges.items() if last >= number
            }
            open_merges |= {column: (last, texts.get(column, "")) for column, last in merged.get(number, ())}
            texts |= {column: text for column, (_, text) in open_merges.items()}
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


def _sheet_rows(reader: Any, file: DataFile) -> Iterator[Any]:
    with warnings.catch_warnings(action="ignore"):  # They are about styles and what saving would lose.
        sheet = reader.load()[file.sheet]
    sheet.reset_dimensions()  # Some programs declare too few rows, and some all that there could be.
    return _up_to_the_limit(sheet.iter_rows(), file)


def _up_to_the_limit(rows: Iterator[Any], file: DataFile) -> Iterator[Any]:
    for number in itertools.count(1):
        with warnings.catch_warnings(action="ignore"):
            row = next(rows, None)
        if row is None:
            return
        if number > _ROW_LIMIT:
            raise UserError(f"{file.label} is over the limit of {_ROW_LIMIT:,} rows. Save it as CSV.")
        yield row


def _cell_text(cell: Any, is_formula: bool, is_calculated: bool) -> str:
    """The text that a spreadsheet program shows, or an `UnusableCell`."""
    value = cell.value
    # Programs that do not calculate leave no result, or a 0 and a request to calculate.
    has_no_result = cell.data_type == "n" and (value is None or (value == 0 and not is_calculated))
    if is_formula and has_no_result:
        problem = "has a formula with no stored result. Open the file in a spreadsheet program, and save it."
        return UnusableCell("=", f"cell {cell.coordinate} {problem}")
    if cell.data_type == "e":
        return UnusableCell(str(value), f"cell {cell.coordinate} shows the error {value}. Correct it.")
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    code = cell.number_format.replace(")_(", ");_(")  # openpyxl's accounting format lacks semicolons.
    try:
        return cell_formats.shown(value, code)
    except cell_formats.UnknownCellFormat:
        problem = f"has the format {code}, which cannot be shown here. Save the sheet as CSV."
        return UnusableCell(str(value), f"cell {cell.coordinate} {problem}")
