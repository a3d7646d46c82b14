"""Code common to all table readers: find the header, and map cells to its columns."""

from collections import Counter
from collections.abc import Sequence

from burnish.data.readers.row import RowLocation, normalize_name
from burnish.utils.errors import UserError

MAX_TITLE_ROW_COUNT = 29
# Rows after `MAX_TITLE_ROW_COUNT` are searched only to report the header's location in an error.
SEARCHED_ROW_COUNT = 1000
Cells = Sequence[str]


def count_nonempty_cells(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def count_known_names(cells: Cells, known_names: set[str]) -> int:
    return len(known_names.intersection(map(normalize_name, cells)))


def find_header(rows: Sequence[Cells], known_names: set[str]) -> int:
    """Return the index of the header in `rows`. Titles and notes may precede it.

    `known_names` are the usable column names.
    """
    leading_rows = rows[: MAX_TITLE_ROW_COUNT + 1]
    known_counts = [count_known_names(cells, known_names) for cells in leading_rows]
    widths = [count_nonempty_cells(cells) for cells in leading_rows]
    known_count = max(known_counts)
    best_index = known_counts.index(known_count)
    is_widest = all(width < max(widths[best_index], 2) for width in widths[:best_index])
    if known_count > 1 or (known_count and is_widest):
        return best_index
    for index, cells in enumerate(rows[len(leading_rows) :], len(leading_rows)):
        if count_known_names(cells, known_names) >= min(len(known_names), 2):
            return index
    if not any(widths):
        return 0
    common_width, _ = Counter(filter(None, widths)).most_common(1)[0]
    return next(index for index, width in enumerate(widths) if width >= common_width)


def check_title_count(title_count: int, header_location: RowLocation) -> None:
    if title_count > MAX_TITLE_ROW_COUNT:
        raise UserError(
            f"{header_location} looks like the header, but {title_count} rows precede it, and the "
            f"limit is {MAX_TITLE_ROW_COUNT}. Remove the rows above the header."
        )


def _normalize_cells(cells: Cells) -> list[str]:
    """Strips quotes too: a byte-order mark in mid-file leaves the first cell's quotes unparsed."""
    names = [normalize_name(cell.lstrip("\ufeff").strip().strip('"')) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


class Table:
    def __init__(self, header: Cells, location: RowLocation, titles: Sequence[Cells] = ()) -> None:
        self.columns = [cell.strip() for cell in header]
        for name, count in Counter(filter(None, self.columns)).items():
            if count > 1:
                raise UserError(f"{location}: two columns are named {name!r}. Rename one.")
        while self.columns and not self.columns[-1]:
            self.columns.pop()
        self._header_names = _normalize_cells(header)
        self._titles = [*map(_normalize_cells, titles)]
        self._max_header_length = max(len("".join(cells)) for cells in (header, *titles)) * 2 + 200

    def is_skipped(self, cells: Cells, location: RowLocation) -> bool:
        """Whether `cells` is blank, a code fence, or a repeated header or title.

        Concatenated files repeat their headers and titles.
        """
        if sum(map(len, cells)) > self._max_header_length:
            return not count_nonempty_cells(cells)
        names = _normalize_cells(cells)
        if (
            not count_nonempty_cells(cells)
            or names == ["```"]
            or names == self._header_names
            or (names and names in self._titles)
        ):
            return True
        row_set, header_set = {*filter(None, names)}, {*filter(None, self._header_names)}
        if len(row_set & header_set) > 1 and (row_set <= header_set or header_set <= row_set):
            raise UserError(
                f"{location} is a second header, with other columns or another order. Give the "
                "tables as separate files."
            )
        return False

    def get_values(self, cells: Cells) -> dict[str, str]:
        return {name: cell for name, cell in zip(self.columns, cells, strict=False) if name}
