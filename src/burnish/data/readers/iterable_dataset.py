"""Read a `datasets.IterableDataset` from any row, with retries after network failures."""

import time
from collections.abc import Iterator
from typing import Any

from burnish.data.readers.formats import enumerate_rows
from burnish.data.readers.row import Row
from burnish.utils import terminal
from burnish.utils.errors import TrainingError, UserError, summarize_error

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 15, 30)
_STATE_INTERVAL_ROWS = 1000  # Rows between calls to `state_dict`, which is slow.
# HTTP client errors are not `OSError`s, and the client depends on the huggingface_hub version.
_NETWORK_PACKAGES = {"aiohttp", "http", "httpcore", "httpx", "httpx2", "urllib3"}
# The dataset stages whose `state_dict` loses no rows. A shuffle stage loses its buffered rows.
_RESUMABLE_STAGES = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}


def read_iterable_dataset(name: str, hf_dataset: Any, read_position: Any) -> Iterator[Row]:
    """`read_position` is [a `state_dict`, the row count at that state, the current row count]."""
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            for row in _read_rows(name, hf_dataset, read_position):
                read_position, delays = row.read_position, iter(RETRY_DELAYS_SECONDS)
                yield row
            return
        except UserError:
            raise
        except Exception as error:  # Iteration runs user code and a network client.
            summary = summarize_error(error).rstrip(".")
            message = f"Cannot read {name}: {type(error).__name__}: {summary}."
            if not _is_transient(error) or (delay := next(delays, None)) is None:
                raise TrainingError(message) from error
            terminal.print_warning(f"{message} Retrying in {delay} s.")
            time.sleep(delay)


def _read_rows(name: str, hf_dataset: Any, start_position: Any) -> Iterator[Row]:
    state, state_row_count, skipped_count = start_position or (None, 0, 0)
    hf_dataset = hf_dataset.with_format(None)  # A copy, with independent state.
    has_exact_state = _has_exact_state(hf_dataset)
    if state and has_exact_state:
        hf_dataset.load_state_dict(state)
    else:
        state, state_row_count = None, 0
    for row in enumerate_rows(name, hf_dataset, state_row_count, has_null_padding=True):
        if has_exact_state and row.read_position % _STATE_INTERVAL_ROWS == 0:
            state, state_row_count = hf_dataset.state_dict(), row.read_position
        if row.read_position > skipped_count:
            yield row._replace(read_position=[state, state_row_count, row.read_position])


def _has_exact_state(hf_dataset: Any) -> bool:
    stage = getattr(hf_dataset, "_ex_iterable", None)
    while type(stage).__name__ in _RESUMABLE_STAGES:
        if (stage := getattr(stage, "ex_iterable", None)) is None:
            return True
    return False


def _is_transient(error: BaseException | None) -> bool:
    """Follows `error.__cause__` too, because `datasets` wraps some errors."""
    if error is None or isinstance(error, FileNotFoundError | PermissionError):
        return False
    package = type(error).__module__.partition(".")[0]
    return (
        isinstance(error, OSError) or package in _NETWORK_PACKAGES or _is_transient(error.__cause__)
    )
