"""Finds the header of a table or a sheet: the row that names its columns."""

from collections.abc import Sequence

from tpu_tune.data.readers.data_file import DataFile
from tpu_tune.data.readers.rows import ReadOptions, normalized_name
from tpu_tune.errors import UserError

TITLE_LINES = 20
"""The header must be among this many first lines."""


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find(file: DataFile, top: Sequence[Sequence[str]], options: ReadOptions) -> int:
    """The number of lines above the header, given the cells of the table's first lines."""
    filled = [number for number, cells in enumerate(top) if not is_blank(cells)]
    for count, number in enumerate(filled):
        names, titles = top[number], filled[:count]
        if not options.is_header(names):
            continue
        # A title has fewer cells than the table. A full line above may be the real, unknown header.
        are_short = all(len(top[title]) < len(names) or not top[title][-1].strip() for title in titles)
        if are_short or is_blank(top[number - 1]):
            for title in titles:
                options.note(file, title + 1, "line(s) above the header passed over")
            return number
    return filled[0] if filled else 0


class TableHeader:
    """A table's column names. In concatenated tables, they and the `titles` above them occur again."""

    def __init__(
        self, file: DataFile, line: int, names: Sequence[str], titles: Sequence[Sequence[str]]
    ) -> None:
        self.names, self._file, self._titles = names, file, titles
        self._plain = _normalized_names(names)
        self.count = len(self._plain)
        if len(set(self._plain)) < self.count:
            raise UserError(f"{file.place(line)}: two columns have the same name. Rename one.")

    def is_repeated_by(self, line: int, cells: Sequence[str]) -> bool:
        """Whether `cells` repeat the header or a title. `names` then follows the repeat's blank columns.

        In a table of one column the name could also be a text, so only its exact spelling is a repeat.
        """
        if cells in self._titles:
            return True
        if cells[0].strip() and normalized_name(cells[0]) not in self._plain:
            return False
        if self.count == 1:
            return list(cells) == list(self.names)
        plain = _normalized_names(cells)
        if sorted(plain) != sorted(self._plain):
            return False
        if plain != self._plain:  # Not a BadRow: skipping this header would swap the columns below it.
            raise UserError(
                f"{self._file.place(line)}: this has the header's names in another order. If it starts "
                "another table, save that as a file of its own. If it is a row, remove it, or rename a "
                "column."
            )
        spellings = {normalized_name(name): name for name in self.names}
        self.names = [spellings.get(normalized_name(cell), "") for cell in cells]
        return True


def _normalized_names(cells: Sequence[str]) -> list[str]:
    return [normalized_name(cell) for cell in cells if cell.strip()]
