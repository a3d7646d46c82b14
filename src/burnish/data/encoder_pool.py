"""Encode batches of rows in order, in forked processes once there are enough of them."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from burnish.data.encoder import EncodedRow, RowEncoder
from burnish.data.process_pool import ProcessPool
from burnish.data.readers.row import Row
from burnish.utils.distributed import DistributedContext

_BATCH_ROW_COUNT = 256  # Per rank.
_BATCH_CHARACTER_COUNT = 2**19  # Per rank.
_SERIAL_BATCH_COUNT = 8  # Starting the workers takes about as long as encoding this many batches.
EncodedRows = list[list[EncodedRow]]  # One list of results per input row.


def estimate_row_size(row: Row) -> int:
    """Return the approximate character count, without traversing nested values."""
    return sum(len(value) for value in row.values.values() if isinstance(value, str | list))


def _batch_rows(rows: Iterable[Row], world_size: int) -> Iterator[list[Row]]:
    max_row_count = _BATCH_ROW_COUNT * world_size
    max_character_count = _BATCH_CHARACTER_COUNT * world_size
    batch, character_count = [], 0
    for row in rows:
        batch.append(row)
        character_count += estimate_row_size(row)
        if len(batch) == max_row_count or character_count >= max_character_count:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


class EncoderPool:
    def __init__(self, encoder: RowEncoder, dist_context: DistributedContext) -> None:
        self._encoder, self._dist_context = encoder, dist_context
        self._pool: ProcessPool | None = None
        # Outside Linux, fork is unavailable or unsafe; the tokenizer still uses multiple threads.
        core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
        self._worker_count = min(core_count // dist_context.local_world_size, 16)
        self._can_fork = self._worker_count > 1
        os.environ.setdefault("TOKENIZERS_PARALLELISM", str(not self._can_fork).lower())

    def finish_startup(self, keep_workers: bool) -> None:
        """Disable forking, and stop partitioning rows across ranks.

        Forking a process that is training would double its memory. Later buffers are read in a
        background thread while the ranks are training, so they cannot use collectives.
        """
        self._can_fork, self._dist_context = False, DistributedContext()
        if not keep_workers:
            self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def encode_rows(
        self, rows: Iterable[Row], epoch: int
    ) -> Iterator[tuple[Row, list[EncodedRow]]]:
        """Yield each row with its results. Each rank encodes a shard and all-gathers the rest."""
        dist_context = self._dist_context
        world_size = dist_context.world_size
        for batch, local_results in self._encode_local_shards(rows, epoch):
            results_by_rank = dist_context.all_gather(local_results)
            for index, row in enumerate(batch):
                yield row, results_by_rank[index % world_size][index // world_size]

    def _encode_local_shards(
        self, rows: Iterable[Row], epoch: int
    ) -> Iterator[tuple[list[Row], EncodedRows]]:
        """Yield each batch of `rows` with the results for this rank's shard of it."""
        pending: deque[tuple[list[Row], Future[EncodedRows]]] = deque()
        for batch_index, batch in enumerate(_batch_rows(rows, self._dist_context.world_size)):
            local_rows = batch[self._dist_context.rank :: self._dist_context.world_size]
            if batch_index == _SERIAL_BATCH_COUNT and self._can_fork and not self._pool:
                self._pool = ProcessPool(self._encoder, self._worker_count)
            if not self._pool:
                yield batch, self._encoder(local_rows, epoch)
                continue
            pending.append((batch, self._pool.submit(local_rows, epoch)))
            if len(pending) > 2 * self._worker_count:
                oldest_batch, future = pending.popleft()
                yield oldest_batch, future.result()
        for batch, future in pending:
            yield batch, future.result()
