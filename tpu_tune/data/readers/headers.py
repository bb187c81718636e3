"""The row of a table or a sheet that names its columns."""

from collections.abc import Sequence

from tpu_tune.data.readers.data_file import File
from tpu_tune.data.readers.rows import Reading, plain_name
from tpu_tune.errors import UserError

TITLE_LINES = 20
"""The header is looked for among this many."""


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find(file: File, top: Sequence[Sequence[str]], reading: Reading) -> int:
    """How many of a table's first lines stand above its header."""
    filled = [number for number, cells in enumerate(top) if not is_blank(cells)]
    for count, number in enumerate(filled):
        names, titles = top[number], filled[:count]
        if not reading.is_header(names):
            continue
        # A title does not fill the table's width. A header that we do not recognize would.
        are_narrow = all(len(top[title]) < len(names) or not top[title][-1].strip() for title in titles)
        if are_narrow or is_blank(top[number - 1]):
            for title in titles:
                reading.note(file, title + 1, "line(s) above the header passed over")
            return number
    return filled[0] if filled else 0


class Header:
    """Tables that were joined have their header, and any `titles` above it, again further down."""

    def __init__(self, file: File, line: int, names: Sequence[str], titles: Sequence[Sequence[str]]) -> None:
        self.names, self._file, self._titles = names, file, titles
        self._plain = _plain_names(names)
        self.count = len(self._plain)
        if len(set(self._plain)) < self.count:
            raise UserError(f"{file.place(line)}: two columns have the same name. Rename one.")

    def takes(self, line: int, cells: Sequence[str]) -> bool:
        """Whether `cells` repeat the header. A lone name is a likely text too, so its spelling counts."""
        if cells in self._titles:
            return True
        if cells[0].strip() and plain_name(cells[0]) not in self._plain:
            return False
        if self.count == 1:
            return list(cells) == list(self.names)
        plain = _plain_names(cells)
        if sorted(plain) != sorted(self._plain):
            return False
        if plain != self._plain:  # No bad row: to skip a header would swap the columns below it.
            raise UserError(
                f"{self._file.place(line)}: this has the header's names in another order. If it starts "
                "another table, save that as a file of its own. If it is a row, remove it, or rename a "
                "column."
            )
        spellings = {plain_name(name): name for name in self.names}
        self.names = [spellings.get(plain_name(cell), "") for cell in cells]
        return True


def _plain_names(cells: Sequence[str]) -> list[str]:
    return [plain_name(cell) for cell in cells if cell.strip()]
