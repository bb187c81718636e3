"""The stages that judge a row alone. Each gives the reason to remove it, or None.

The limits for code are Granite Code's (Mishra et al. 2024).
"""

import fnmatch
import html.parser
import re
from collections.abc import Sequence
from pathlib import Path

import pygments.lexers

from tpu_tune.data.cleaning.documents import Document
from tpu_tune.data.cleaning.shingles import words
from tpu_tune.data.readers.rows import Row, listed, normalized_name
from tpu_tune.data.readers.text_files import language
from tpu_tune.errors import UserError, suggest
from tpu_tune.storage.files import read_text

PATH_COLUMNS = ("path", "file_path", "file_name", "filename", "max_stars_repo_path")
LICENSE_COLUMNS = (
    "license",
    "licenses",
    "licence",
    "licences",
    "max_stars_repo_licenses",
    "detected_licenses",
)


def find_column(row: Row, given: str | None, usual: Sequence[str], flag: str | None) -> str | None:
    """The column `given`, or else the first `usual` one. If `flag` is set, it is an error to have none."""
    found = next(filter(row.column, [given] if given else usual), None)
    if flag and not found:
        raise UserError(
            f"{row.file.label} has the columns {listed(row.cells)}. Name the right one with {flag}."
        )
    return found


def file_patterns(languages: Sequence[str]) -> list[str]:
    """The globs of the files in `languages`. Languages share extensions, and any match will do."""
    lexers = pygments.lexers.get_all_lexers()
    known = {alias.lower(): patterns for name, aliases, patterns, _ in lexers for alias in (*aliases, name)}
    for name in languages:
        if name.lower() not in known:
            raise UserError(f"There is no language '{name}'. {suggest(name.lower(), known)[:300]}")
    return [pattern.lower() for name in languages for pattern in known[name.lower()]]


def unwanted_language(path: str, wanted: Sequence[str] | None) -> str | None:
    """`wanted` are file patterns. Without them, any language that Pygments knows will do."""
    if wanted is None:
        return None if language(path) else "no language has its extension"
    name = Path(path.lower().removesuffix(".gz")).name
    is_wanted = any(fnmatch.fnmatchcase(name, pattern) for pattern in wanted)
    return None if is_wanted else "not one of the chosen languages"


def poor_code(path: str, text: str) -> str | None:
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if sum(map(str.isalpha, text)) < len(text) / 4:
        return "under 25% letters"
    if "<?xml version=" in text[:100] and suffix not in (".xsl", ".xslt"):
        return "an XML header"
    if suffix in (".html", ".htm", ".xhtml") and _VisibleText.length(text) < max(100, len(text) / 5):
        return "HTML with under 20% or 100 characters of visible text"
    if suffix in (".json", ".yaml", ".yml") and not 50 <= len(text) <= 5000:
        return "JSON or YAML outside 50 to 5,000 characters"
    return None


def unwanted_license(cell: object, allowed: Sequence[str]) -> str | None:
    """A row under several licences needs all of them allowed."""
    names = cell if isinstance(cell, list) else re.split("[,;]", str(cell or "").strip("[]"))
    names = [normalized_name(str(name)).strip("'\"") for name in names]
    names = [name for name in names if name]
    others = [name for name in names if name not in map(normalized_name, allowed)]
    if not names:
        return "no licence"
    return f"under {listed(others)}" if others else None


class KeywordFilter:
    """Counts whole words and phrases, whatever their letter case and the punctuation between."""

    def __init__(self, path: Path, threshold: int) -> None:
        self._phrases: dict[str, set[tuple[str, ...]]] = {}
        for number, line in enumerate(read_text(path).splitlines(), start=1):
            if phrase := words(line):
                self._phrases.setdefault(phrase[0], set()).add(tuple(phrase))
            elif line.strip():
                raise UserError(
                    f"{path}, line {number}: a keyword needs a letter or a digit. Remove that line."
                )
        if not self._phrases:
            raise UserError(f"{path} has no keywords. Put one on each line.")
        self._threshold = threshold

    def __call__(self, document: Document) -> str | None:
        text = words(document.system) + document.words
        count = sum(
            any(tuple(text[at : at + len(phrase)]) == phrase for phrase in self._phrases[word])
            for at, word in enumerate(text)
            if word in self._phrases
        )
        return f"{count} keyword(s)" if count >= self._threshold else None


class _VisibleText(html.parser.HTMLParser):
    count = 0

    @classmethod
    def length(cls, text: str) -> int:
        parser = cls()
        try:
            parser.feed(text)
        except AssertionError:  # Its answer to a broken <![ declaration. The text before still counts.
            return parser.count
        return parser.count + len(parser.rawdata.partition("<")[0].strip())

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in ("script", "style"):
            self.count += len(" ".join(data.split()))
