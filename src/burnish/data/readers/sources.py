"""Open a recipe's data source, so that its rows can be read repeatedly and from any position."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.data.readers.files import find_files, is_local_path
from burnish.data.readers.formats import enumerate_rows, read_file
from burnish.data.readers.iterable_dataset import read_iterable_dataset
from burnish.data.readers.row import Row
from burnish.recipe import Source
from burnish.utils.errors import UserError, format_suggestion, summarize_error

# Reads one file or dataset from a read position, or from the start for None.
PartReader = Callable[[Any], Iterator[Row]]
_SPLIT_PATTERN = re.compile(r"([\w.-]+)?(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass
class SourceReader:
    settings: Source
    part_readers: list[PartReader]
    files: list[Any] = field(default_factory=list)
    excluded_files: list[str] = field(default_factory=list)
    start_index: int = 0
    stop_index: int | None = None

    def read_rows(self, start_position: Any = None) -> Iterator[Row]:
        """A read position is [the part index, the position in that part, the row count so far]."""
        start_part_index, part_position, row_count = start_position or (0, None, 0)
        for part_index in range(start_part_index, len(self.part_readers)):
            read_part = self.part_readers[part_index]
            for row in read_part(part_position if part_index == start_part_index else None):
                if row.is_first_chunk:  # The chunks of a text file count as one row.
                    row_count += 1
                if self.stop_index is not None and row_count > self.stop_index:
                    return
                if row_count > self.start_index:
                    yield Row(
                        row.values,
                        row.location,
                        [part_index, row.read_position, row_count],
                        row.is_first_chunk,
                        row.is_last_chunk,
                    )
                if row_count == self.stop_index and row.is_last_chunk:
                    return


def open_source(source: Source, known_names: set[str], is_eval: bool) -> SourceReader:
    """`known_names` are the usable column names, which identify the header of a table."""
    match = _SPLIT_PATTERN.fullmatch((source.split or "").replace(" ", ""))
    if not match:
        raise UserError(f"The split {source.split!r} should look like valid or train[:2000].")
    split, start_bound, stop_bound = match.groups()
    path = Path(source.path)
    is_saved_dataset = any((path / name).exists() for name in ("dataset_dict.json", "state.json"))
    if source.rows is not None or is_saved_dataset or not is_local_path(source.path):
        rows = source.rows
        if rows is None:
            rows = _load_hf_dataset(source, is_saved_dataset)
        rows = _select_split(rows, source, split, is_eval)
        reader = SourceReader(source, [_create_part_reader(source.path, rows)])
    else:
        files, excluded_files = find_files(source.path, split, is_eval)
        has_column_settings = any([source.prompt, source.completion, source.messages])
        is_tabular = has_column_settings and not source.function
        part_readers: list[PartReader] = [
            partial(read_file, file, source.sheet, known_names, is_tabular) for file in files
        ]
        reader = SourceReader(source, part_readers, files, [*map(str, excluded_files)])

    row_count = 0
    if any(bound and not bound.isdigit() for bound in (start_bound, stop_bound)):
        if source.stream:
            raise UserError(
                f"A stream's length is unknown: {source.split} must count from its start."
            )
        row_count = sum(row.is_first_chunk for row in reader.read_rows())
    reader.start_index = _resolve_slice_bound(start_bound or "0", row_count)
    reader.stop_index = _resolve_slice_bound(stop_bound, row_count) if stop_bound else None
    return reader


def _resolve_slice_bound(bound: str, row_count: int) -> int:
    index = round(row_count * int(bound[:-1]) / 100) if bound.endswith("%") else int(bound)
    return max(row_count + index, 0) if bound.startswith("-") else index


def _load_hf_dataset(source: Source, is_saved_dataset: bool) -> Any:
    import datasets

    try:
        if is_saved_dataset:
            return datasets.load_from_disk(source.path)
        return datasets.load_dataset(source.path, source.config, streaming=source.stream)
    except Exception as error:  # datasets and huggingface_hub raise many exception types.
        # The `ValueError` for a missing config, for example, lists the valid configs.
        if is_saved_dataset or isinstance(error, ValueError):
            cause = " ".join(str(error).split())[:400]
            raise UserError(f"Cannot load the data set {source.path}: {cause}") from None
        suggestion = format_suggestion(source.path, map(str, Path(source.path).parent.glob("*")))
        hint = suggestion or f" {summarize_error(error)}"
        raise UserError(
            f"{source.path} is not a file, and cannot be loaded from the hub.{hint}"
        ) from None


def _select_split(rows: Any, source: Source, split: str | None, is_eval: bool) -> Any:
    if not isinstance(rows, dict):  # Only a dict has splits.
        return rows
    if split:
        split_names = [split]
    else:
        split_names = ["validation", "valid", "dev", "test"] if is_eval else ["train"]
        if len(rows) == 1:
            split_names.extend(rows)
    for name in split_names:
        if name in rows:
            return rows[name]
    raise UserError(f"{source.path} has the splits {', '.join(rows)}. Set split to one of them.")


def _get_frame_records(frame: Any) -> list[dict[str, Any]]:
    """Restores the integer columns that pandas converts to floats when a value is missing."""
    floats = frame.select_dtypes("float")
    is_integer = (
        floats.isna().any() & (floats.isna() | (floats % 1 == 0) & (floats.abs() < 2**53)).all()
    )
    frame = frame.astype(dict.fromkeys(floats.columns[is_integer.astype(bool)], "Int64"))
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _create_part_reader(name: str, rows: Any) -> PartReader:
    if hasattr(rows, "state_dict"):
        return partial(read_iterable_dataset, name, rows)
    if hasattr(rows, "column_names") and hasattr(rows, "with_format"):
        hf_dataset = rows.with_format(None) if rows.format["type"] != "custom" else rows

        def read_hf_dataset(start_index: int | None) -> Iterator[Row]:
            remaining_rows = hf_dataset.select(range(len(hf_dataset))[start_index:] or [])
            return enumerate_rows(name, remaining_rows, start_index or 0, has_null_padding=True)

        return read_hf_dataset
    if is_data_frame := hasattr(rows, "to_dict"):
        rows = _get_frame_records(rows)
    try:
        row_list = list(rows)
    except TypeError:
        raise UserError(f"data should be a path or rows, not a {type(rows).__name__}.") from None
    return lambda start_index: enumerate_rows(
        name, islice(row_list, start_index, None), start_index or 0, has_null_padding=is_data_frame
    )
