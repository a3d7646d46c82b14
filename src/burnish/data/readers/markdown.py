"""Read Markdown pipe tables."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from burnish.data.readers.row import Row
from burnish.data.readers.scanner import Scanner
from burnish.data.readers.tables import SEARCHED_ROW_COUNT, Table, count_known_names
from burnish.utils.errors import UserError


def find_markdown_header(sample: str, known_names: set[str]) -> int | None:
    """Return the index of the first line above a delimiter row, preferably with `known_names`."""
    lines = sample.split("\n", SEARCHED_ROW_COUNT)[:SEARCHED_ROW_COUNT]
    indices = [index for index, line in enumerate(lines[1:]) if _is_delimiter_row(line)]
    return max(
        indices,
        key=lambda index: count_known_names(_split_cells(lines[index]), known_names) > 0,
        default=None,
    )


def read_markdown_table(scanner: Scanner, header_index: int, start_position: Any) -> Iterator[Row]:
    """Text between tables is skipped. A later table must have the same header."""
    header = _split_cells(next(islice(scanner.read_lines(), header_index, None)))
    table = Table(
        [name.strip("*`") for name in header],
        scanner.location._replace(number=scanner.line_number - 1),
    )
    if start_position:
        scanner.seek(start_position)
    location, is_in_table, pending_row = scanner.location, True, None
    for line in scanner.read_lines():
        if _is_delimiter_row(line):
            if pending_row:  # The previous line was a header.
                raise UserError(
                    f"{pending_row.location}: a second table has other columns. Keep one table."
                )
        elif pending_row:
            yield pending_row
        cells, pending_row = _split_cells(line), None
        # After a blank line, only a line with row syntax continues the table.
        has_row_syntax = line.lstrip().startswith("|") or len(cells) == len(header) > 1
        is_in_table = bool(line.strip()) and (is_in_table or has_row_syntax)
        if is_in_table and not (_is_delimiter_row(line) or table.is_skipped(cells, location)):
            if len(cells) != len(header):
                raise UserError(
                    f"{location} has {len(cells)} cells, but the header names {len(header)}. "
                    "Write a row on one line, and a | in a cell as \\|."
                )
            pending_row = Row(table.get_values(cells), location, scanner.get_read_position())
        location = scanner.location
    if pending_row:
        yield pending_row


def _is_delimiter_row(line: str) -> bool:
    return "|" in line and all(re.fullmatch(":?-+:?", cell) for cell in _split_cells(line))


def _split_cells(line: str) -> list[str]:
    content = re.sub(r"(?<!\\)\|\Z", "", line.strip().removeprefix("|"))
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", content)]
