"""Select the sequences of each batch, deterministically from the recipe and its seed."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from burnish.data.loader import ShuffleBuffer, SourceLoader
from burnish.data.store import SampleStore
from burnish.recipe import Recipe
from burnish.utils.errors import UserError

SampleReference = tuple[SampleStore, int]


class _SourceCursor:
    """The position in one source. In a weighted mix, each source has an independent epoch count."""

    def __init__(
        self, sampler: "BatchSampler", source_index: int, loader: SourceLoader, state: Any
    ) -> None:
        self.sampler, self.source_index, self.loader = sampler, source_index, loader
        self.epoch, start_position, self.buffer_index, offset, self.drawn_count = state
        self._open_buffers(start_position)
        self.offset = offset

    def get_state(self) -> list[Any]:
        start_position = self.buffer.start_position
        return [self.epoch, start_position, self.buffer_index, self.offset, self.drawn_count]

    def _open_buffers(self, start_position: Any) -> None:
        self._buffers = self.sampler.iterate_buffers(self.loader, self.epoch, start_position)
        self._set_buffer(next(self._buffers))

    def _set_buffer(self, buffer: ShuffleBuffer) -> None:
        self.buffer, self.offset, self.indices = buffer, 0, buffer.get_sequence_indices()
        if self.sampler.recipe.shuffle:
            seed = [self.sampler.recipe.seed, self.source_index, self.epoch, self.buffer_index]
            np.random.default_rng(seed).shuffle(self.indices)
        self.lengths = buffer.store.index["length"][self.indices]
        if buffer is not self.loader.first_buffer:
            self.sampler.on_buffer(buffer)

    def count_remaining(self) -> int:
        """Skip exhausted buffers and count the current one's undrawn sequences; 0 at epoch end."""
        while self.offset == len(self.indices) and self.buffer.next_position:
            self.buffer_index += 1
            self._set_buffer(next(self._buffers))
        return len(self.indices) - self.offset

    def start_next_epoch(self) -> None:
        self.epoch, self.buffer_index = self.epoch + 1, 0
        self._open_buffers(None)
        if not self.count_remaining():
            raise UserError(f"{self.loader.source.path} has no examples in epoch {self.epoch + 1}.")


class BatchSampler:
    """Draws batches indefinitely. The last batch of an epoch may be smaller."""

    def __init__(
        self,
        recipe: Recipe,
        loaders: Sequence[SourceLoader],
        state: Any = None,
        on_buffer: Callable[[ShuffleBuffer], None] = lambda _: None,
        iterate_buffers: Callable[
            [SourceLoader, int, Any], Iterator[ShuffleBuffer]
        ] = SourceLoader.iterate_buffers,
    ) -> None:
        self.recipe, self.on_buffer, self.iterate_buffers = recipe, on_buffer, iterate_buffers
        initial_state: Any = state or (0, 0, [(0, None, 0, 0, 0)] * len(loaders))
        self.epoch, self.drawn_count, cursor_states = initial_state
        self.cursors = [
            _SourceCursor(self, index, loader, cursor_states[index])
            for index, loader in enumerate(loaders)
        ]
        self.weights = [loader.source.weight for loader in loaders if loader.source.weight]
        # An epoch of a weighted mix has as many sequences as all sources together. With a stream
        # among them, it is unbounded.
        self.mix_epoch_size: int | None = None
        buffers = [loader.first_buffer for loader in loaders]
        if not any(buffer.next_position for buffer in buffers):
            self.mix_epoch_size = sum(len(buffer.get_sequence_indices()) for buffer in buffers)

    def get_state(self) -> list[Any]:
        """Return the JSON-serializable state from which sampling can resume."""
        return [self.epoch, self.drawn_count, [cursor.get_state() for cursor in self.cursors]]

    def get_buffer_digests(self) -> list[str]:
        """Return the digests of the current buffers, which a resumed sampler must reproduce."""
        return [cursor.buffer.digest for cursor in self.cursors]

    def _select_cursor(self) -> _SourceCursor | None:
        """Return the cursor to draw the next sequence from, or None at the end of an epoch."""
        if self.weights:
            if self.drawn_count == self.mix_epoch_size:
                return None
            least_drawn = min(
                self.cursors,
                key=lambda cursor: (cursor.drawn_count + 0.5) / self.weights[cursor.source_index],
            )
            if not least_drawn.count_remaining():
                least_drawn.start_next_epoch()
            return least_drawn
        active_cursors = [cursor for cursor in self.cursors if cursor.count_remaining()]
        if len(active_cursors) < 2 or not self.recipe.shuffle:
            return active_cursors[0] if active_cursors else None
        # Sampling in proportion to the remaining counts equals shuffling all sources together.
        rng = random.Random(f"{self.recipe.seed} {self.epoch} {self.drawn_count}")
        remaining_counts = [cursor.count_remaining() for cursor in active_cursors]
        return rng.choices(active_cursors, remaining_counts)[0]

    def draw_batch(self) -> list[SampleReference]:
        batch_size, max_token_count = self.recipe.batch_size, self.recipe.batch_tokens
        references: list[SampleReference] = []
        token_count = 0
        if self._select_cursor() is None:
            self.drawn_count = 0
            if not self.weights:
                for exhausted_cursor in self.cursors:
                    exhausted_cursor.start_next_epoch()
        while cursor := self._select_cursor():
            token_count += cursor.lengths[cursor.offset]
            is_over_budget = max_token_count and token_count > max_token_count
            if len(references) == batch_size or (references and is_over_budget):
                return references
            references.append((cursor.buffer.store, int(cursor.indices[cursor.offset])))
            cursor.offset += 1
            cursor.drawn_count += 1
            self.drawn_count += 1
        self.epoch += 1
        return references
