"""Text and source files as documents, and long text in parts that tokenize as the whole would."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO

from tpu_tune.data.readers.data_file import File, unreadable
from tpu_tune.data.readers.rows import BadRow, Reading, Row

# No token spans the gap between two words, or a lone line end. Text with neither is cut anywhere.
_GAPS = (re.compile(r"(?<=\w) (?=[^\W\d])"), re.compile(r"(?<=\S\n)(?=\w)"))


def read(file: File, text: IO[str], reading: Reading) -> Iterator[Row | BadRow]:
    line, first = 1, True
    for part, last in parts(iter(lambda: text.read(reading.block), ""), reading.block):
        if first and line == 1 and "\0" in part and file.suffix not in (".txt", ".md"):
            reading.note(file, 1, "binary file(s) passed over")
            return
        if found := unreadable(part, reading.encoding):
            yield BadRow(file, line + found[0], found[1])
        else:
            yield Row(file, line, {"text": part, "path": file.relative}, first, last)
        line, first = line + part.count("\n"), bool(found)


def parts(chunks: Iterable[str], size: int) -> Iterator[tuple[str, bool]]:
    """The text of `chunks` in parts of at most `size`, and whether each is the last."""
    text, start = "", 0
    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        while len(text) - start > size:
            end = start + size
            gaps = (gap.search(text, end - size // 8, end) for gap in _GAPS)
            end = next((found.start() for found in gaps if found), end)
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
