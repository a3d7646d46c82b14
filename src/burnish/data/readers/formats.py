"""Dispatch a file to the reader for its format. Includes the text and Parquet readers."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from typing import IO, Any

from burnish.data.readers.delimited import read_csv
from burnish.data.readers.json_rows import read_json
from burnish.data.readers.row import Row, RowLocation, convert_to_builtins, convert_to_row
from burnish.data.readers.scanner import DECOMPRESSORS, File, Scanner, open_bytes
from burnish.data.readers.workbook import read_workbook
from burnish.utils.errors import UserError, summarize_error
from burnish.utils.text import CHUNK_CHARACTER_COUNT, find_chunk_end

FILE_FORMATS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "json"),
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    ".parquet": "parquet",
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"], "workbook"),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
}


def get_file_format(file: File) -> str | None:
    name = PurePath(file.name.lower())
    if name.suffix in DECOMPRESSORS:
        name = name.with_suffix("")
    return FILE_FORMATS.get(name.suffix)


def read_file(
    file: File, sheet: str | None, known_names: set[str], is_tabular: bool, start_position: Any
) -> Iterator[Row]:
    """Yield the rows of `file` after `start_position`.

    `is_tabular` means that the recipe names columns. A .txt file is then read as TSV, which
    spreadsheets export as "Unicode text".
    """
    file_format, name = get_file_format(file), str(file)
    with open_bytes(file) as stream:
        if file_format == "parquet":
            yield from _read_parquet(name, stream, start_position or 0)
        elif file_format == "workbook":
            yield from read_workbook(name, stream, sheet, known_names, start_position)
        elif file_format == "json":
            yield from read_json(Scanner(name, stream), known_names, start_position)
        elif file_format == "text" and not is_tabular:
            yield from _read_text(Scanner(name, stream), start_position)
        else:
            delimiter = "," if file_format == "csv" else "\t"
            yield from read_csv(Scanner(name, stream), delimiter, known_names, start_position)


def _read_text(scanner: Scanner, start_position: Any) -> Iterator[Row]:
    if start_position:
        scanner.seek(start_position)
    is_first_chunk = not start_position
    while True:
        while len(scanner.text) - scanner.offset <= CHUNK_CHARACTER_COUNT and scanner.read_chunk():
            pass
        if scanner.offset == len(scanner.text):
            return
        location = scanner.location
        text = scanner.consume_text(find_chunk_end(scanner.text, scanner.offset))
        read_position = scanner.get_read_position()
        is_last_chunk = scanner.offset == len(scanner.text)
        yield Row({"text": text}, location, read_position, is_first_chunk, is_last_chunk)
        is_first_chunk = False


def _read_parquet(name: str, stream: IO[bytes], start_index: int) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        group_start = 0
        for group_index in range(file.num_row_groups):
            row_count = file.metadata.row_group(group_index).num_rows
            if group_start + row_count > start_index:
                batches = file.iter_batches(256, [group_index], use_threads=False)
                rows = (row for batch in batches for row in batch.to_pylist())
                skipped_count = max(start_index - group_start, 0)
                yield from enumerate_rows(
                    name,
                    islice(rows, skipped_count, None),
                    group_start + skipped_count,
                    has_null_padding=True,
                )
            group_start += row_count
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {name} as Parquet: {summarize_error(error)}") from None


def enumerate_rows(
    name: str, rows: Iterable[Any], start_index: int, has_null_padding: bool
) -> Iterator[Row]:
    """Number `rows` from `start_index + 1`. A row's number is also its read position."""
    for number, row in enumerate(rows, start_index + 1):
        location = RowLocation(name, "row", number)
        values = convert_to_builtins(convert_to_row(row), location, has_null_padding)
        if not isinstance(values, dict):
            raise UserError(f"{location} is a {type(row).__name__}, not a dict of columns.")
        yield Row(values, location, number)
