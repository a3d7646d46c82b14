"""Read spreadsheets. Each cell becomes the text that a spreadsheet program displays."""

import datetime
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from burnish.data.readers.row import Row, RowLocation
from burnish.data.readers.tables import (
    SEARCHED_ROW_COUNT,
    Cells,
    Table,
    check_title_count,
    count_known_names,
    find_header,
)
from burnish.utils.errors import UserError, format_suggestion


class _Sheet(NamedTuple):
    name: str
    header: Cells
    header_index: int
    title_count: int
    body_rows: Iterator[Cells]


def _format_cell(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # Spreadsheets display 15 significant digits.
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n")


def _parse_sheet(worksheet: Any, known_names: set[str]) -> _Sheet:
    # `iter_rows` starts at the sheet's first row, even if that is above the used range.
    rows = ([*map(_format_cell, cells)] for cells in worksheet.iter_rows())
    first_used_index = worksheet.start[0] if worksheet.start else 0
    leading_rows = [*islice(rows, first_used_index + SEARCHED_ROW_COUNT)]
    title_count = find_header(leading_rows[first_used_index:], known_names)
    header_index = first_used_index + title_count
    body_rows = chain(leading_rows[header_index + 1 :], rows)
    return _Sheet(worksheet.name, leading_rows[header_index], header_index, title_count, body_rows)


def read_workbook(
    name: str,
    stream: IO[bytes],
    sheet_name: str | None,
    known_names: set[str],
    start_position: int | None,
) -> Iterator[Row]:
    try:
        workbook = CalamineWorkbook.from_filelike(stream)
        visible_names = [
            metadata.name
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible
        ]
        if sheet_name and sheet_name not in workbook.sheet_names:
            suggestion = format_suggestion(sheet_name, workbook.sheet_names)
            hint = suggestion or f" It has {', '.join(visible_names)}."
            raise UserError(f"{name} has no sheet {sheet_name!r}.{hint}")
        selected_names = [sheet_name] if sheet_name else visible_names
        worksheets = [*map(workbook.get_sheet_by_name, selected_names)]
    except CalamineError as error:
        raise UserError(f"Cannot read {name} as a workbook: {error}.") from None

    sheets = [_parse_sheet(worksheet, known_names) for worksheet in worksheets if worksheet.height]
    sheets = [sheet for sheet in sheets if count_known_names(sheet.header, known_names)] or sheets
    if len(sheets) > 1:
        raise UserError(
            f"{name} has several sheets of data: {', '.join(sheet.name for sheet in sheets)}. "
            f"Choose one: --data '{{path: {name}, sheet: {sheets[0].name}}}'"
        )
    for sheet in sheets:
        header_location = RowLocation(name, "row", sheet.header_index + 1)
        check_title_count(sheet.title_count, header_location)
        table = Table(sheet.header, header_location)
        for number, cells in enumerate(sheet.body_rows, header_location.number + 1):
            location = RowLocation(name, "row", number)
            if number > (start_position or 0) and not table.is_skipped(cells, location):
                yield Row(table.get_values(cells), location, number)
