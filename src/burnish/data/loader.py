"""Load one source into shuffle buffers: one buffer for files, successive ones for a stream."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from burnish.data.diagnostics import ProblemLog, RowProblem
from burnish.data.encoder import EncodedRow, RowEncoder
from burnish.data.encoder_pool import EncoderPool, estimate_row_size
from burnish.data.readers.row import Row
from burnish.data.readers.sources import SourceReader
from burnish.data.sample import Sample
from burnish.data.store import SampleStore
from burnish.data.windows import WindowSplitter
from burnish.utils.distributed import DistributedContext

_MAX_BUFFER_CHARACTER_COUNT = 2**26
_MAX_LEADING_INVALID_ROWS = 256  # Reading stops if this many rows from the start are all invalid.


@dataclass
class ShuffleBuffer:
    """Sequences that are shuffled together."""

    start_position: Any  # Pass it to `SourceLoader.iterate_buffers` to read this buffer again.
    next_position: Any = None  # The next buffer's `start_position`; None for the last buffer.
    store: SampleStore = field(default_factory=SampleStore)
    held_out_rows: np.ndarray | None = None  # The row IDs that are reserved for evaluation.
    problems: ProblemLog = field(default_factory=ProblemLog)
    row_count: int = 0
    character_count: int = 0
    has_text: bool = False
    promptless_count: int = 0  # Rows in which every column of the prompt template is empty.
    has_rejected: bool = False  # Whether any row has a rejected answer, even an unused one.
    answer_counts: Counter[bool] = field(default_factory=Counter)  # Chosen and rejected answers.
    stop_ids: set[int] = field(default_factory=set)
    schema_names: dict[str, None] = field(default_factory=dict)
    columns: dict[str, None] = field(default_factory=dict)
    used_columns: set[str] = field(default_factory=set)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.store.index["hash"].tobytes()).hexdigest()[:16]

    def get_sequence_indices(self, held_out: bool = False) -> np.ndarray:
        """Return the store indices of the training (or `held_out`) sequences, in file order."""
        held_out_rows: ArrayLike = [] if self.held_out_rows is None else self.held_out_rows
        return np.flatnonzero(np.isin(self.store.index["row"], held_out_rows) == held_out)


@dataclass
class _ReaderState:
    """An open source, positioned at the start of a buffer."""

    rows: Iterator[Row]
    splitter: WindowSplitter
    lookahead: list[Row] = field(default_factory=list)  # Already consumed from `rows`.


class SourceLoader:
    def __init__(
        self,
        reader: SourceReader,
        encoder: RowEncoder,
        window_length: int,
        dist_context: DistributedContext,
        on_progress: Callable[[int], None],
    ) -> None:
        """Read the first buffer of epoch 0, calling `on_progress` with the current row count."""
        self.reader = reader
        self.window_length = window_length
        self.encoder_pool = EncoderPool(encoder, dist_context)
        self.source, self.recipe = reader.settings, encoder.recipe
        self.is_encoder_decoder = encoder.is_encoder_decoder
        # The reader at the end of the last buffer. Reopening a stream at that position can
        # require reading it from its start.
        self._open_readers: dict[str, _ReaderState] = {}
        self._prefetch: Future[ShuffleBuffer] | None = None
        self._is_closed = False
        has_more_to_encode = False
        try:
            self.first_buffer = self.read_buffer(0, None, on_progress)
            has_more_to_encode = bool(self.first_buffer.next_position or self.source.function)
        finally:
            self.encoder_pool.finish_startup(keep_workers=has_more_to_encode)

    def read_buffer(
        self, epoch: int, start_position: Any, on_progress: Callable[[int], None] | None = None
    ) -> ShuffleBuffer:
        """Read the buffer at `start_position`, which is None for the first one of `epoch`."""
        read_position, carry, file_and_schema = start_position or (None, [], None)
        file, expected_schema = file_and_schema or (None, None)
        state = self._open_readers.pop(json.dumps([epoch, read_position]), None)
        state = state or self._open_reader(epoch, read_position, carry)
        buffer, splitter = ShuffleBuffer(start_position), state.splitter
        has_valid_row, row = False, None
        for row, results in self.encoder_pool.encode_rows(self._read_rows(state, buffer), epoch):
            buffer.row_count += 1
            if row.location.file != file or not expected_schema:
                file, expected_schema = row.location.file, results[0].schema_name
            for result in results:
                if result.schema_name not in ("", expected_schema) and not self.source.function:
                    message = (
                        f"Its data format is {result.schema_name}, "
                        f"but the file's first row is {expected_schema}."
                    )
                    problem = RowProblem(message, is_fatal=True)
                    result = replace(result, sequences=[], is_chosen=(), problems=[problem])
                self._add_result(buffer, splitter, row, result)
                has_valid_row = has_valid_row or not any(
                    problem.is_fatal and not problem.max_length for problem in result.problems
                )
            if self.source.stream:
                carry = _locate_carry(carry, read_position, results, splitter)
                read_position = row.read_position
            if buffer.row_count == _MAX_LEADING_INVALID_ROWS and not has_valid_row and on_progress:
                break
            if on_progress and buffer.row_count % 256 == 0:
                on_progress(buffer.row_count)
        if buffer.next_position:
            self._open_readers = {json.dumps([epoch, buffer.next_position]): state}
            buffer.next_position = [buffer.next_position, carry, [file, expected_schema]]
        elif row:
            for window in splitter.flush():
                buffer.store.add(Sample((window,)), -1 - len(buffer.store), row.location)
        return buffer

    def _open_reader(self, epoch: int, read_position: Any, carry: Any) -> _ReaderState:
        if isinstance(carry, list):  # Empty, or the token IDs themselves in checkpoint format 1.
            rows, pending_tokens = self.reader.read_rows(read_position), carry
        else:
            rows = self.reader.read_rows(carry["mark"])
            encoded_rows = self.encoder_pool.encode_rows(islice(rows, carry["row_count"]), epoch)
            texts = [tokens for _, results in encoded_rows for tokens in _get_text_tokens(results)]
            pending_tokens = [*chain.from_iterable(texts)][-carry["token_count"] :]
        splitter = WindowSplitter(self.window_length, self.recipe.join, pending_tokens)
        return _ReaderState(rows, splitter)

    def _read_rows(self, state: _ReaderState, buffer: ShuffleBuffer) -> Iterator[Row]:
        """Yield rows. For a stream, stop when `buffer` is full and set its `next_position`."""
        row_count = character_count = 0
        previous_row = None
        for row in chain(state.lookahead, state.rows):
            if self._is_closed:
                raise CancelledError
            if self.source.stream:
                if previous_row and (
                    row_count == self.recipe.shuffle_buffer
                    or character_count > _MAX_BUFFER_CHARACTER_COUNT
                ):
                    buffer.next_position, state.lookahead = previous_row.read_position, [row]
                    return
                row_count += 1
                character_count += estimate_row_size(row)
                previous_row = row
            yield row

    def _add_result(
        self, buffer: ShuffleBuffer, splitter: WindowSplitter, row: Row, result: EncodedRow
    ) -> None:
        if result.is_prompt_empty:
            buffer.promptless_count += 1
        buffer.stop_ids.update(result.stop_ids)
        buffer.character_count += result.character_count
        if result.schema_name:
            buffer.schema_names[result.schema_name] = None
            buffer.columns |= dict.fromkeys(result.columns)
            buffer.used_columns |= result.used_columns
        for problem in result.problems:
            buffer.problems.add(problem, row.location)
        buffer.has_rejected |= result.has_rejected
        buffer.answer_counts.update(set(result.is_chosen))
        if not result.is_text:
            for sample in result.get_samples():
                buffer.store.add(sample, row.read_position[-1], row.location, result.prompt_hash)
            return
        for sequence in result.sequences:
            buffer.has_text = True
            for window in splitter.add_tokens(
                sequence.token_ids, row.is_last_chunk, sequence.weight
            ):
                # One file may be the entire dataset, so each window gets a unique (negative) row
                # ID and is held out separately.
                buffer.store.add(Sample((window,)), -1 - len(buffer.store), row.location)

    def iterate_buffers(self, epoch: int, start_position: Any = None) -> Iterator[ShuffleBuffer]:
        """Yield the buffers of `epoch` from `start_position` on, prefetching one ahead."""
        can_reuse_first = start_position is None and not (epoch and self.source.function)
        buffer = self.first_buffer if can_reuse_first else self.read_buffer(epoch, start_position)
        buffer.held_out_rows = self.first_buffer.held_out_rows
        while buffer.next_position:
            # Closing this generator must not join the thread: that can deadlock in the garbage
            # collector.
            executor = ThreadPoolExecutor(1)
            future = self._prefetch = executor.submit(self.read_buffer, epoch, buffer.next_position)
            executor.shutdown(wait=False)
            yield buffer
            buffer = future.result()
        yield buffer

    def close(self) -> None:
        """Stop prefetching, and release the worker processes and the open file."""
        self._is_closed = True
        if self._prefetch:
            wait([self._prefetch], timeout=5)  # It may be blocked on the network.
        self.encoder_pool.close()
        self._open_readers = {}


def _get_text_tokens(results: list[EncodedRow]) -> list[np.ndarray]:
    return [
        sequence.token_ids for result in results if result.is_text for sequence in result.sequences
    ]


def _locate_carry(
    carry: Any, read_position: Any, results: list[EncodedRow], splitter: WindowSplitter
) -> Any:
    """Return the source range of `splitter.pending_tokens`, which carry over to the next window.

    `results` belong to the row that follows `read_position`, and `carry` is the range before that
    row. A checkpoint stores the range instead of the token IDs, which would disclose the text.
    """
    token_count = len(splitter.pending_tokens)
    if not token_count:
        return []
    if token_count <= sum(map(len, _get_text_tokens(results))):
        return {"mark": read_position, "row_count": 1, "token_count": token_count}
    if isinstance(carry, list):  # The window started before a checkpoint of format 1.
        return splitter.pending_tokens.tolist()
    return carry | {"row_count": carry["row_count"] + 1, "token_count": token_count}
