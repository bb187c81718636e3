"""Selects the files of a folder or glob that are data, and decides whether they are tables or documents.

The section on folders in docs/data.md states the rules.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from tpu_tune.data.readers import file_formats, text_files, workbooks
from tpu_tune.data.readers.data_file import TABLES, WORKBOOKS, DataFile
from tpu_tune.data.readers.rows import ReadOptions, listed
from tpu_tune.data.sources import ignore_rules
from tpu_tune.errors import UserError

_METADATA_TEXTS = re.compile(r"(readme|licen[sc]e|notice|_success)(\b.*)?", re.IGNORECASE)
_METADATA_TABLES = re.compile(
    r".*\.report\.json|(dataset_(infos?|dict)|dataset-metadata)\.json", re.IGNORECASE
)

_FOR_TRAINING = re.compile(r"(^|/)train(ing|set)?(?![a-z])", re.IGNORECASE)
_CALLED_DATA = re.compile(r"data(sets?)?(?![a-z])", re.IGNORECASE)
_IN_TESTS = re.compile(r"(^|/)(_*tests?_*|test_?data|fixtures?|specs?|examples|samples)/", re.IGNORECASE)

# Limits on the side files of a folder of tables: a script, a config, some notes.
_SIDE_FILES = 10
_SIDE_PROSE_BYTES = 2**12
_SIDE_SHARE = 0.01

_CONFIG_BYTES = 2**16
_FIXTURES_SHARE = 0.1
"""Tables of up to this share of the size of a folder's texts are taken for fixtures, and not for data."""
_SAMPLED_FILES = 100
"""The most files of one kind that are opened to see what they hold."""


@dataclass(frozen=True)
class FileSelection:
    files: list[DataFile]
    is_documents: bool
    """Whether each file is one text, and not a table of rows."""


def select_files(name: str, files: list[DataFile], options: ReadOptions, is_glob: bool) -> FileSelection:
    """The data among the `files` of the folder or glob `name`."""
    in_runs = ignore_rules.in_run_folders(files)
    files = _sniff_txt_files([file for file in files if file not in in_runs], options)
    if not files:
        raise UserError(f"{name} holds only the folders of runs. Name the data.")
    tables = [f for f in files if f.suffix in TABLES and not _METADATA_TABLES.fullmatch(_name(f))]
    texts = [f for f in files if _is_text(f) and not _METADATA_TEXTS.fullmatch(_name(f))]
    ignored = _ignored(files, is_glob) if texts or not tables else set()
    texts = [file for file in texts if file not in ignored]
    if tables and _tables_are_the_data(name, tables, texts, ignored, options):
        return FileSelection(_without_configs(tables, options), False)
    kept = [file for file in files if file not in ignored and not _holds_rows(file, options)]
    if not kept:
        raise UserError(
            f"The .gitignore in {name} excludes all of its text. To read it even so, name it with a glob "
            f"such as '{_glob(files[0])}'."
        )
    return select_file(kept[0], options) if len(kept) == 1 else FileSelection(kept, True)


def select_file(file: DataFile, options: ReadOptions) -> FileSelection:
    """A file that the user named is data, provided that its format is known."""
    (file,) = _sniff_txt_files([file], options)
    if file.suffix not in TABLES and not text_files.language(file.relative):
        raise UserError(
            f"Cannot tell the format of {file.label}. Give JSON Lines (.jsonl), JSON, CSV, TSV, Parquet, "
            "Excel (.xlsx), text (.txt) or source code. Save another spreadsheet as .xlsx, and unpack an "
            "archive."
        )
    return FileSelection([file], file.suffix not in TABLES)


def select_sheets(file: DataFile, option_sets: Sequence[ReadOptions]) -> tuple[list[DataFile], list[str]]:
    """The sheets to read, and the names of the others.

    They are those with a header that the first of `option_sets` accepts, or else the next.
    """
    visible, hidden = workbooks.sheets(file)
    if len(visible) == 1:
        return visible, hidden
    for options in option_sets:
        tops = {sheet: file_formats.first_rows(sheet, options, 1) for sheet in visible}
        filled = [sheet for sheet in visible if tops[sheet]]
        chosen = [sheet for sheet in filled if options.is_header(tops[sheet][0].cells)]
        if chosen:
            return chosen, [sheet.sheet for sheet in filled if sheet not in chosen] + hidden
    return visible, hidden


def _ignored(files: list[DataFile], is_glob: bool) -> set[DataFile]:
    """The files that git ignores, unless a glob matches nothing else: then the user asked for them."""
    ignored = ignore_rules.ignored_by_git(files)
    return set() if is_glob and len(ignored) == len(files) else ignored


def _tables_are_the_data(
    name: str, tables: list[DataFile], texts: list[DataFile], ignored: set[DataFile], options: ReadOptions
) -> bool:
    """Whether a folder's data is its `tables`, and not its `texts`. Refuses a folder where both could be."""
    if not texts:
        return True
    likeliest = sorted(tables, key=lambda file: (not _is_prominent(file), -file.size))[:_SAMPLED_FILES]
    examples = {file for file in likeliest if _holds_examples(file, options)}
    with_rows = [file for file in tables if file in examples or _holds_rows(file, options)]
    if _are_side_files(texts, [f for f in with_rows if not _IN_TESTS.search(f.relative)], examples, ignored):
        return True
    competing = [file for file in with_rows if file in examples or file not in ignored]
    if not any(map(_is_prominent, examples)) and _size(competing) <= _FIXTURES_SHARE * _size(texts):
        return False
    table = min(competing, key=lambda file: file not in examples)
    text = max(texts, key=lambda file: file.size)
    raise UserError(
        f"{name} holds both rows ({_first_names(competing)}) and texts ({_first_names(texts)}). Name "
        f"one kind with a glob, such as '{_glob(table)}' or '{_glob(text)}'."
    )


def _are_side_files(
    texts: list[DataFile], tables: list[DataFile], examples: set[DataFile], ignored: set[DataFile]
) -> bool:
    """Whether `texts` are just scripts and notes beside `tables`.

    `examples` are the tables with a dataset's columns. A table that git ignores may be a program's output, so
    it counts only if it is named like data.
    """
    if not tables:
        return False
    intended = [
        file for file in tables if file not in ignored or (file in examples and _is_called_data(file))
    ]
    if _size(texts) <= _SIDE_SHARE * _size(intended):
        return True
    prose = [file for file in texts if file.suffix in (".txt", ".md")]
    if len(texts) > _SIDE_FILES or _size(prose) > _SIDE_PROSE_BYTES:
        return False
    has_one_script = len(texts) - len(prose) <= 1
    has_training_set = any(_FOR_TRAINING.search(file.relative) for file in intended if file in examples)
    are_outweighed = _size(texts) <= _size(list(filter(_is_prominent, intended)))
    return has_one_script or has_training_set or are_outweighed


def _is_called_data(file: DataFile) -> bool:
    return bool(_FOR_TRAINING.search(file.relative) or _CALLED_DATA.match(file.relative))


def _is_prominent(file: DataFile) -> bool:
    """Whether it lies at the top of its folder, or is named like training data."""
    return "/" not in file.relative or _is_called_data(file)


def _without_configs(tables: list[DataFile], options: ReadOptions) -> list[DataFile]:
    """Drops small .json files of one object that is not an example, if other tables have many rows."""
    largest = sorted(tables, key=lambda file: -file.size)[:_SAMPLED_FILES]
    if not any(_holds_rows(file, options) for file in largest):
        return tables

    def is_config(file: DataFile) -> bool:
        if file.suffix != ".json" or file.size > _CONFIG_BYTES:
            return False
        rows = file_formats.first_rows(file, options, 2)
        return len(rows) == 1 and not options.is_header(rows[0].cells)

    return [file for file in tables if not is_config(file)]


def _holds_rows(file: DataFile, options: ReadOptions) -> bool:
    """Whether it is a table. A .json file needs two rows, since one object may be a config."""
    if file.suffix != ".json":
        return file.suffix in TABLES
    return len(file_formats.first_rows(file, options, 2)) == 2


def _holds_examples(file: DataFile, options: ReadOptions) -> bool:
    """Whether its first row has a dataset's columns."""
    parts = workbooks.sheets(file)[0] if file.suffix in WORKBOOKS else [file]
    return any(
        options.is_header(row.cells) for part in parts for row in file_formats.first_rows(part, options, 1)
    )


def _sniff_txt_files(files: list[DataFile], options: ReadOptions) -> list[DataFile]:
    """Finds the .txt files that hold rows. If the first ones are all prose, the rest are not opened."""
    plain = [file for file in files if file.suffix == ".txt"]
    seen = {file: file_formats.sniff_txt(file, options) for file in plain[:_SAMPLED_FILES]}
    if any(file.format for file in seen.values()):
        seen |= {file: file_formats.sniff_txt(file, options) for file in plain[_SAMPLED_FILES:]}
    return [seen.get(file, file) for file in files]


def _is_text(file: DataFile) -> bool:
    return file.suffix not in TABLES and (
        file.suffix in ("", ".log") or bool(text_files.language(file.relative))
    )


def _name(file: DataFile) -> str:
    return PurePosixPath(file.relative).name


def _size(files: Sequence[DataFile]) -> int:
    return sum(file.size for file in files)


def _first_names(files: Sequence[DataFile]) -> str:
    names = [file.relative for file in files[:3]]
    return listed([*names, "..."] if len(files) > 3 else names)


def _glob(file: DataFile) -> str:
    """A glob for the files of this kind, to suggest in an error."""
    root = file.url.removesuffix(file.relative)
    return f"{root}**/*{PurePosixPath(file.relative).suffix}"
