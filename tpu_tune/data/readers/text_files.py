"""Reads a text or source file as one document, in parts that tokenize as the whole would."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO

from tpu_tune.data.readers.data_file import DataFile, find_bad_bytes
from tpu_tune.data.readers.rows import BadRow, ReadOptions, Row

# Where to cut: no token spans the space between two words, or a lone line end.
_CUT_POINTS = (re.compile(r"(?<=\w) (?=[^\W\d])"), re.compile(r"(?<=\S\n)(?=\w)"))


def read(file: DataFile, text: IO[str], options: ReadOptions) -> Iterator[Row | BadRow]:
    """A row with `text` and `path` for each part of the file."""
    line, is_first = 1, True
    chunks = iter(lambda: text.read(options.part_size), "")
    for part, is_last in parts(chunks, options.part_size):
        if is_first and line == 1 and "\0" in part and file.suffix not in (".txt", ".md"):
            options.note(file, 1, "binary file(s) passed over")
            return
        bad_bytes = find_bad_bytes(part, options.encoding)
        if bad_bytes:
            lines_before, problem = bad_bytes
            yield BadRow(file, line + lines_before, problem)
        else:
            yield Row(file, line, {"text": part, "path": file.relative}, is_first, is_last)
        line += part.count("\n")
        is_first = bool(bad_bytes)  # What follows a skipped part is a new document.


def parts(chunks: Iterable[str], size: int) -> Iterator[tuple[str, bool]]:
    """The text of `chunks` in parts of at most `size`, and whether each is the last."""
    text, start = "", 0
    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        while len(text) - start > size:
            limit = start + size
            cuts = (pattern.search(text, limit - size // 8, limit) for pattern in _CUT_POINTS)
            end = next((cut.start() for cut in cuts if cut), limit)
            yield text[start:end], False
            start = end
    yield text[start:], True


def language(path: str) -> str | None:
    """Pygments's name for the language of a file, from its extension."""
    name = PurePosixPath(path.replace("\\", "/").lower().removesuffix(".gz"))
    return _language(f"a{name.suffix}" if name.suffix else name.name.capitalize())


@functools.lru_cache(maxsize=4096)
def _language(name: str) -> str | None:
    import pygments.lexers

    for spelling in (name, name.upper()):  # R's is .R
        if lexer := pygments.lexers.find_lexer_class_for_filename(spelling):
            return lexer.name
    return None
