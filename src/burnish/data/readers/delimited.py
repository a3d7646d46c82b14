"""Read CSV and TSV files. Cells stay verbatim strings."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from burnish.data.readers.markdown import find_markdown_header, read_markdown_table
from burnish.data.readers.row import MAX_ROW_LENGTH, Row, RowLocation
from burnish.data.readers.scanner import Scanner
from burnish.data.readers.tables import (
    MAX_TITLE_ROW_COUNT,
    SEARCHED_ROW_COUNT,
    Cells,
    Table,
    check_title_count,
    count_known_names,
    count_nonempty_cells,
    find_header,
)
from burnish.utils.errors import UserError

_NO_DELIMITER = "\uffff"  # A Unicode noncharacter.
_Record = tuple[Cells, RowLocation]


def read_csv(
    scanner: Scanner, default_delimiter: str, known_names: set[str], start_position: Any
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    scanner.read_chunk()
    dialect, title_count, known_count = _detect_dialect(
        scanner.text, default_delimiter, known_names
    )
    header_index = find_markdown_header(scanner.text, known_names)
    if header_index is not None and (dialect["delimiter"] == "|" or not known_count):
        yield from read_markdown_table(scanner, header_index, start_position)
        return
    leading_rows = list(islice(csv.reader(scanner.read_lines(), **dialect), title_count + 1))
    *titles, header = leading_rows or [[]]
    header_location = scanner.location._replace(number=scanner.line_number - 1)
    check_title_count(title_count, header_location)
    table = Table(header, header_location, titles)
    if len(header) == 1:  # With a single column, a delimiter can only be part of the text.
        dialect["delimiter"] = _NO_DELIMITER
    records = _read_records(scanner, dialect, table)
    first_record = next(records, None)
    if start_position:
        scanner.seek(start_position)
        records = _read_records(scanner, dialect, table)
    elif first_record:
        records = chain([first_record], records)
    for record in records:
        _require_valid_width(
            record, first_record or record, table, len(header), dialect["delimiter"]
        )
        cells, location = record
        if dialect["delimiter"] == "\t" and _has_merged_rows(cells):
            raise UserError(
                f"{location} has a cell that opens with a quote and spans the rows after it. "
                'If that quote is part of the text, write the cell like """Hi"" he said".'
            )
        yield Row(table.get_values(cells), location, scanner.get_read_position())


def _detect_dialect(
    sample: str, default_delimiter: str, known_names: set[str]
) -> tuple[dict[str, Any], int, int]:
    """Select the `csv.reader` options that find the most `known_names` in the header of `sample`.

    Returns those options, the number of rows above the header, and the number of names found.
    """

    def score_delimiter(delimiter: str) -> tuple[tuple[int, int], dict[str, Any], int]:
        rows: list[Cells] = []
        with suppress(csv.Error):
            reader = csv.reader(io.StringIO(sample), delimiter=delimiter)
            rows.extend(islice(reader, SEARCHED_ROW_COUNT))
        rows = rows or [[]]
        header_index = find_header(rows, known_names)
        header = rows[header_index]
        same_width_count = sum(
            len(cells) == len(header) > 1 for cells in rows[header_index : MAX_TITLE_ROW_COUNT + 1]
        )
        has_initial_space = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        dialect = {"delimiter": delimiter, "skipinitialspace": has_initial_space}
        return (count_known_names(header, known_names), same_width_count), dialect, header_index

    candidates = map(score_delimiter, dict.fromkeys(default_delimiter + ",;\t|"))
    (known_count, _), dialect, title_count = max(candidates, key=lambda candidate: candidate[0])
    return dialect, title_count, known_count


def _read_records(scanner: Scanner, dialect: dict[str, Any], table: Table) -> Iterator[_Record]:
    location = scanner.location
    try:
        for cells in csv.reader(scanner.read_lines(), strict=True, **dialect):
            if not table.is_skipped(cells, location):
                yield cells, location
            location = scanner.location
    except csv.Error:
        raise UserError(
            f"{location} has a quote that is not closed or not doubled. In a table, "
            'a cell with quotes is written like "say ""hi""".'
        ) from None


def _require_valid_width(
    record: _Record, first_record: _Record, table: Table, header_width: int, delimiter: str
) -> None:
    """An unquoted `delimiter` shifts the cells after it, even if that only adds an empty cell."""
    cells, location = record
    if not count_nonempty_cells(cells[len(table.columns) :]):
        if len(cells) == len(first_record[0]):
            return
        cells, location = max(record, first_record, key=lambda candidate: len(candidate[0]))
        if len(cells) <= header_width:
            return
    raise UserError(
        f"{location} has {len(cells)} cells, but the header names {len(table.columns)}. "
        f"Put quotes around cells that hold {delimiter!r}."
    )


def _has_merged_rows(cells: Cells) -> bool:
    """Whether `cells` is several complete TSV rows, which a literal quote has merged.

    Many programs write TSV files without quoting, so a quote may be part of the text.
    """
    lines = "\t".join(cells).split("\n")
    if len(lines) <= 1 or len(cells) <= 1:
        return False
    return all(line.count("\t") == len(cells) - 1 for line in lines)
