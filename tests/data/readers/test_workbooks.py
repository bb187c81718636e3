import datetime
import zipfile

import openpyxl
import pytest

from tests.support import data
from tpu_tune import UserError
from tpu_tune.config.settings import ReadSettings
from tpu_tune.data.readers import cell_formats, workbooks
from tpu_tune.data.sources.source import open_data, read_options

HEADER = ["prompt", "response"]
SHEET = "xl/worksheets/sheet1.xml"
AFTERNOON = datetime.datetime(2026, 3, 4, 15, 5, 9)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def save(tmp_path):
    def save(book, *edits):
        """Each edit is a part of the archive, some bytes in it, and their replacement.

        openpyxl writes an empty value in one of two ways, by whether lxml is installed.
        """
        book.save(path := tmp_path / "a.xlsx")
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name).replace(b"<v></v>", b"<v />") for name in archive.namelist()}
        for name, old, new in edits:
            assert old in parts[name]
            parts[name] = parts[name].replace(old, new)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in parts.items():
                archive.writestr(name, content)
        return path

    return save


def pairs(path):
    rows = open_data(str(path)).rows(read_options(ReadSettings()))
    return [(row.text("prompt"), row.text("response")) for row in rows]


def test_a_sheet_gives_the_tokens_of_its_rows(save, llama):
    rows = [["Our questions"], [], [None, *HEADER], [None, "é?", 7, "#N/A"], [], [None, "a_x000D_\nb", True]]
    path = save(workbook(One=rows), (SHEET, b'<dimension ref="A1:D6"', b'<dimension ref="A1:A1"'))
    tokenizer = data.tokenizer_in(llama)
    assert data.items(path, tokenizer) == data.items([("é?", "7"), ("a\nb", "TRUE")], tokenizer)


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (4000.0, "General", "4000"),
        (-12, "@", "-12"),
        (2.675, "0.00", "2.68"),
        (2.5, "0", "3"),
        (0.5, "#.0#", ".5"),
        (501, "00000", "00501"),
        (0.07, "0%", "7%"),
        (0.1234, "0.0%", "12.3%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, r"#,##0_);[Red]\(#,##0\)", "(1,235)"),
        (0, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', "$-"),
        (3, r"#,##0.00\ [$€-407]", "3.00 €"),
        (99960, "0.00E+00", "1.00E+05"),
        (1.5, '0.0" kg"', "1.5 kg"),
        (AFTERNOON, "mm-dd-yy", "2026-03-04"),
        (AFTERNOON, "dd.mm.yyyy hh:mm:ss", "04.03.2026 15:05:09"),
        (AFTERNOON, r"[$-409]dddd\,\ mmmm\ d\,\ yyyy;@", "Wednesday, March 4, 2026"),
        (AFTERNOON, "d-mmm-yy", "4-Mar-26"),
        (AFTERNOON.time(), "h:mm AM/PM", "3:05 PM"),
        (AFTERNOON.time(), "mm:ss", "05:09"),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ],
    ids=str,
)
def test_numbers_and_dates_are_what_their_cells_show(value, code, text):
    assert cell_formats.shown(value, code) == text


@pytest.mark.parametrize("code", ["# ?/?", "000-0000", "[>9]0;0.0", "#,##0,", "##0.0E+0"])
def test_another_format_is_not_guessed(code):
    with pytest.raises(cell_formats.UnknownCellFormat):
        cell_formats.shown(1.5, code)


def test_formats_and_merged_cells_reach_the_rows(save):
    book = workbook(One=[HEADER, ["q", 0.25], [None, AFTERNOON], [None, -5]])
    book.active["B2"].number_format, book.active["B3"].number_format = "0%", "d mmm"
    book.active["B4"].number_format = openpyxl.styles.numbers.BUILTIN_FORMATS[44]
    book.active.merge_cells("A2:A3")
    assert pairs(save(book)) == [("q", "25%"), ("q", "4 Mar"), ("", "$(5.00)")]


def test_a_formula_gives_its_stored_result(save):
    book = workbook(One=[HEADER, ["q", "=6*7"]])
    assert pairs(save(book, (SHEET, b"<v />", b"<v>42</v>"))) == [("q", "42")]
    zero = (SHEET, b"<v />", b"<v>0</v>")
    assert pairs(save(book, zero, ("xl/workbook.xml", b'fullCalcOnLoad="1"', b""))) == [("q", "0")]
    for edits in ([], [zero]):
        with pytest.raises(
            UserError, match="sheet 'One', row 2: cell B2 has a formula with no stored result"
        ):
            pairs(save(book, *edits))


def test_a_cell_with_an_error_is_not_trained(save):
    with pytest.raises(UserError, match="cell B2 shows the error #REF!"):
        pairs(save(workbook(One=[HEADER, ["q", "#REF!"]])))


def test_every_visible_sheet_with_examples_is_read(save, capsys):
    one, two = [HEADER, ["a", "b"]], [HEADER[::-1], ["d", "c"]]
    book = workbook(Cover=[["Read me"], ["Please"]], One=one, Empty=[], Two=two, Old=one)
    book["Old"].sheet_state = "hidden"
    assert pairs(save(book)) == [("a", "b"), ("c", "d")]
    assert "passed over the sheet 'Cover', the sheet 'Old'" in capsys.readouterr().err
    with pytest.raises(UserError, match="mixes splits: it has the sheet 'Test' beside 'Train'"):
        pairs(save(workbook(Train=one, Test=two)))
    assert pairs(save(workbook(**{"Billing": one, "Dev tools": two}))) == [("a", "b"), ("c", "d")]


def test_a_workbook_past_a_limit_is_refused(save, monkeypatch):
    book = workbook(One=[HEADER, ["a", "b"]])
    monkeypatch.setattr(workbooks, "SIZE_LIMIT", 2**20)
    monkeypatch.setattr(workbooks, "_ROW_LIMIT", 100)
    for edit, message in (
        ((SHEET, b"</sheetData>", b" " * 2**20 + b"</sheetData>"), "unpacks to 1.0 MiB, which is over the"),
        ((SHEET, b'<row r="2"', b'<row r="2000000000"'), "over the limit of 100 rows"),
        ((SHEET, b"<worksheet", b'<!DOCTYPE a [<!ENTITY a "aa">]><worksheet'), "not a whole Excel workbook"),
    ):
        with pytest.raises(UserError, match=message):
            pairs(save(book, edit))
