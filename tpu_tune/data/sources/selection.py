"""Decides which of a source's files are its data, and whether they are rows or texts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from tpu_tune.data.readers import file_formats, text_files, workbooks
from tpu_tune.data.readers.data_file import TABLES, WORKBOOKS, File
from tpu_tune.data.readers.rows import Reading, listed
from tpu_tune.data.sources import ignore_rules
from tpu_tune.errors import UserError

_ABOUT_TEXTS = re.compile(r"(readme|licen[sc]e|notice|_success)(\b.*)?", re.IGNORECASE)
_ABOUT_TABLES = re.compile(r".*\.report\.json|(dataset_(infos?|dict)|dataset-metadata)\.json", re.IGNORECASE)

_FOR_TRAINING = re.compile(r"(^|/)train(ing|set)?(?![a-z])", re.IGNORECASE)
_CALLED_DATA = re.compile(r"data(sets?)?(?![a-z])", re.IGNORECASE)
_IN_TESTS = re.compile(r"(^|/)(_*tests?_*|test_?data|fixtures?|specs?|examples|samples)/", re.IGNORECASE)

# So little text only comes with a folder's tables: a script, a config, some notes.
_STRAY_FILES, _STRAY_PROSE_BYTES, _STRAY_SHARE = 10, 2**12, 0.01
_CONFIG_BYTES = 2**16
_FIXTURES_SHARE = 0.1
"""Tables up to this share of a folder's text only come with it."""
_LOOKED_INTO = 100
"""Files of one kind that are opened to see what they hold."""


@dataclass(frozen=True)
class Choice:
    files: list[File]
    is_documents: bool


def choose(name: str, files: list[File], reading: Reading, is_glob: bool) -> Choice:
    """`reading` tells the header of a table that holds examples."""
    of_runs = ignore_rules.of_runs(files)
    files = _by_content([file for file in files if file not in of_runs], reading)
    if not files:
        raise UserError(f"{name} holds only the folders of runs. Name the data.")
    tables = [f for f in files if f.suffix in TABLES and not _ABOUT_TABLES.fullmatch(_name(f))]
    texts = [f for f in files if _is_text(f) and not _ABOUT_TEXTS.fullmatch(_name(f))]
    ignored = _ignored(files, is_glob) if texts or not tables else set()
    texts = [file for file in texts if file not in ignored]
    if tables and _are_the_data(name, tables, texts, ignored, reading):
        return Choice(_without_configs(tables, reading), False)
    kept = [file for file in files if file not in ignored and not _holds_rows(file, reading)]
    if not kept:
        raise UserError(
            f"The .gitignore in {name} excludes all of its text. To read it even so, name it with a glob "
            f"such as '{_glob(files[0])}'."
        )
    return choose_named(kept[0], reading) if len(kept) == 1 else Choice(kept, True)


def choose_named(file: File, reading: Reading) -> Choice:
    (file,) = _by_content([file], reading)
    if file.suffix not in TABLES and not text_files.language(file.relative):
        raise UserError(
            f"Cannot tell the format of {file.label}. Give JSON Lines (.jsonl), JSON, CSV, TSV, Parquet, "
            "Excel (.xlsx), text (.txt) or source code. Save another spreadsheet as .xlsx, and unpack an "
            "archive."
        )
    return Choice([file], file.suffix not in TABLES)


def choose_sheets(file: File, readings: Sequence[Reading]) -> tuple[list[File], list[str]]:
    """The sheets whose columns the first of `readings` knows, else the next; and the others' names."""
    visible, hidden = workbooks.sheets(file)
    if len(visible) == 1:
        return visible, hidden
    for reading in readings:
        tops = {sheet: file_formats.first_rows(sheet, reading, 1) for sheet in visible}
        filled = [sheet for sheet in visible if tops[sheet]]
        chosen = [sheet for sheet in filled if reading.is_header(tops[sheet][0].cells)]
        if chosen:
            return chosen, [sheet.sheet for sheet in filled if sheet not in chosen] + hidden
    return visible, hidden


def _ignored(files: list[File], is_glob: bool) -> set[File]:
    """A glob that matches only ignored files has named them."""
    ignored = ignore_rules.by_git(files)
    return set() if is_glob and len(ignored) == len(files) else ignored


def _are_the_data(
    name: str, tables: list[File], texts: list[File], ignored: set[File], reading: Reading
) -> bool:
    """Whether `tables` are a folder's data, or `texts` are. Where both could be, the user must say."""
    if not texts:
        return True
    likeliest = sorted(tables, key=lambda file: (not _is_prominent(file), -file.size))[:_LOOKED_INTO]
    examples = {file for file in likeliest if _holds_examples(file, reading)}
    with_rows = [file for file in tables if file in examples or _holds_rows(file, reading)]
    if _are_strays(texts, [f for f in with_rows if not _IN_TESTS.search(f.relative)], examples, ignored):
        return True
    rivals = [file for file in with_rows if file in examples or file not in ignored]
    if not any(map(_is_prominent, examples)) and _size(rivals) <= _FIXTURES_SHARE * _size(texts):
        return False
    table, text = min(rivals, key=lambda file: file not in examples), max(texts, key=lambda file: file.size)
    raise UserError(
        f"{name} holds both rows ({_some(rivals)}) and texts ({_some(texts)}). Name one kind with a "
        f"glob, such as '{_glob(table)}' or '{_glob(text)}'."
    )


def _are_strays(texts: list[File], tables: list[File], examples: set[File], ignored: set[File]) -> bool:
    """Whether `texts` only come with `tables`. What git ignores may be a program's output, or its data."""
    if not tables:
        return False
    meant = [file for file in tables if file not in ignored or (file in examples and _is_called_data(file))]
    if _size(texts) <= _STRAY_SHARE * _size(meant):
        return True
    prose = [file for file in texts if file.suffix in (".txt", ".md")]
    if len(texts) > _STRAY_FILES or _size(prose) > _STRAY_PROSE_BYTES:
        return False
    has_one_script = len(texts) - len(prose) <= 1
    has_training_set = any(_FOR_TRAINING.search(file.relative) for file in meant if file in examples)
    are_outweighed = _size(texts) <= _size(list(filter(_is_prominent, meant)))
    return has_one_script or has_training_set or are_outweighed


def _is_called_data(file: File) -> bool:
    return bool(_FOR_TRAINING.search(file.relative) or _CALLED_DATA.match(file.relative))


def _is_prominent(file: File) -> bool:
    return "/" not in file.relative or _is_called_data(file)


def _without_configs(tables: list[File], reading: Reading) -> list[File]:
    """Beside tables of many rows, a small .json file with one object that is no example describes them."""
    largest = sorted(tables, key=lambda file: -file.size)[:_LOOKED_INTO]
    if not any(_holds_rows(file, reading) for file in largest):
        return tables

    def is_config(file: File) -> bool:
        if file.suffix != ".json" or file.size > _CONFIG_BYTES:
            return False
        rows = file_formats.first_rows(file, reading, 2)
        return len(rows) == 1 and not reading.is_header(rows[0].cells)

    return [file for file in tables if not is_config(file)]


def _holds_rows(file: File, reading: Reading) -> bool:
    """Any table does, but a .json file may be a program's settings."""
    if file.suffix != ".json":
        return file.suffix in TABLES
    return len(file_formats.first_rows(file, reading, 2)) == 2


def _holds_examples(file: File, reading: Reading) -> bool:
    parts = workbooks.sheets(file)[0] if file.suffix in WORKBOOKS else [file]
    return any(
        reading.is_header(row.cells) for part in parts for row in file_formats.first_rows(part, reading, 1)
    )


def _by_content(files: list[File], reading: Reading) -> list[File]:
    """Where the first of many .txt files are all texts, the rest are not opened."""
    plain = [file for file in files if file.suffix == ".txt"]
    seen = {file: file_formats.by_content(file, reading) for file in plain[:_LOOKED_INTO]}
    if any(file.format for file in seen.values()):
        seen |= {file: file_formats.by_content(file, reading) for file in plain[_LOOKED_INTO:]}
    return [seen.get(file, file) for file in files]


def _is_text(file: File) -> bool:
    return file.suffix not in TABLES and (
        file.suffix in ("", ".log") or bool(text_files.language(file.relative))
    )


def _name(file: File) -> str:
    return PurePosixPath(file.relative).name


def _size(files: Sequence[File]) -> int:
    return sum(file.size for file in files)


def _some(files: Sequence[File]) -> str:
    return listed([file.relative for file in files[:3]] + ["..."] * (len(files) > 3))


def _glob(file: File) -> str:
    root = file.url.removesuffix(file.relative)
    return f"{root}**/*{PurePosixPath(file.relative).suffix}"
