"""Build and validate the dataset that a recipe describes."""

import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from burnish.data.columns import describe_missing_column, find_column
from burnish.data.encoder import ModelLimits, RowEncoder
from burnish.data.hold_out import select_held_out_rows
from burnish.data.inspection import SourceInfo
from burnish.data.loader import ShuffleBuffer, SourceLoader
from burnish.data.preference_encoder import PreferenceEncoder
from burnish.data.readers.sources import SourceReader
from burnish.data.row_template import get_referenced_columns
from burnish.data.sample import TokenSequence
from burnish.data.sampler import BatchSampler, SampleReference
from burnish.data.schemas import get_configured_columns
from burnish.data.vocabulary import Vocabulary, load_vocabulary
from burnish.recipe import Recipe
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import UserError

_MAX_DEFAULT_WINDOW_LENGTH = 2048


@dataclass(frozen=True)
class PreparedDataset:
    recipe: Recipe
    vocabulary: Vocabulary
    loaders: list[SourceLoader]
    eval_loaders: list[SourceLoader]
    max_length: int | None  # None if text and prompt-completion pairs have different defaults.

    @property
    def is_fully_read(self) -> bool:
        """Whether every training source fits in its first buffer, as a short stream may."""
        return not any(loader.first_buffer.next_position for loader in self.loaders)

    @cached_property
    def index(self) -> np.ndarray:
        """The index records of the training sequences in the first buffers."""
        buffers = _get_first_buffers(self.loaders)
        return np.concatenate(
            [buffer.store.index[buffer.get_sequence_indices()] for buffer in buffers]
        )

    @cached_property
    def eval_index(self) -> np.ndarray:
        held_out_records = [
            buffer.store.index[buffer.get_sequence_indices(held_out=True)]
            for buffer in _get_first_buffers(self.loaders)
        ]
        eval_records = [loader.first_buffer.store.index for loader in self.eval_loaders]
        return np.concatenate(held_out_records + eval_records)

    @cached_property
    def digest(self) -> str:
        """A hash of all training sequences; for a stream, of those in its first buffer."""
        return hashlib.sha256(self.index["hash"].tobytes()).hexdigest()

    @cached_property
    def step_count(self) -> int | None:
        """None for an endless run, or a stream without `steps`."""
        recipe = self.recipe
        if recipe.steps or recipe.endless or not self.is_fully_read:
            return recipe.steps
        epochs = recipe.epochs or 1
        if recipe.batch_size:
            return math.ceil(round(epochs * math.ceil(len(self.index) / recipe.batch_size), 6))
        # Assume that a row function returns the same rows in every epoch.
        sampler = BatchSampler(
            recipe, self.loaders, iterate_buffers=lambda loader, *_: iter([loader.first_buffer])
        )
        steps_by_epoch = [0] * math.ceil(epochs)
        while (epoch := sampler.epoch) < epochs:
            sampler.draw_batch()
            steps_by_epoch[epoch] += 1
        return sum(steps_by_epoch[:-1]) + math.ceil(steps_by_epoch[-1] * (epochs % 1 or 1))

    @property
    def tokens_per_step(self) -> float:
        """The estimated token count of a batch."""
        lengths = self.index["length"]
        token_count = self.recipe.batch_tokens or lengths.mean() * (self.recipe.batch_size or 1)
        return float(min(token_count, lengths.sum()) if self.is_fully_read else token_count)

    def iterate_batches(
        self, sampler: BatchSampler, start_step: int = 0
    ) -> Iterator[list[SampleReference]]:
        """Yield the run's remaining batches. `sampler` has already drawn `start_step` batches."""
        epochs = math.inf if self.recipe.endless else self.recipe.epochs or 1
        if self.recipe.steps or (self.recipe.epochs or 1) % 1:
            for _ in range(start_step, self.step_count or 0):
                yield sampler.draw_batch()
        else:
            while sampler.epoch < epochs:
                yield sampler.draw_batch()

    def get_probe_sequences(self, count: int = 2) -> list[TokenSequence]:
        """Return `count` short sequences for model checks, each around its first trained token."""
        buffer = self.loaders[0].first_buffer
        probes = []
        for index in buffer.get_sequence_indices()[:count]:
            sequence = buffer.store[index].sequences[0]
            start = max(sequence.prompt_length - 32, 0)
            probes.append(replace(sequence.slice_tokens(start, start + 64), weight=1.0))
        return probes

    def iterate_eval_references(self) -> Iterator[SampleReference]:
        for buffer in _get_first_buffers(self.loaders):
            for index in buffer.get_sequence_indices(held_out=True):
                yield buffer.store, index
        for buffer in _get_first_buffers(self.eval_loaders):
            for index in buffer.get_sequence_indices():
                yield buffer.store, index

    def get_first_references(self, count: int | None) -> list[SampleReference]:
        """Return references to the first `count` training sequences of each source."""
        return [
            (buffer.store, index)
            for buffer in _get_first_buffers(self.loaders)
            for index in buffer.get_sequence_indices()[:count]
        ]

    def close(self) -> None:
        for loader in self.loaders + self.eval_loaders:
            loader.close()

    def require_valid(self) -> None:
        loaders = self.loaders + self.eval_loaders
        errors = [
            message
            for loader in loaders
            for message in loader.first_buffer.problems.format_messages(is_fatal=True)
        ]
        if errors:
            raise UserError("\n".join(errors))
        for loader in loaders:
            buffer = loader.first_buffer
            if not len(buffer.get_sequence_indices()):
                if len(buffer.store):
                    cause = "eval_data holds out all of it."
                elif buffer.next_position and self.recipe.join:
                    cause = "Its first rows fill no window of max_length. Raise shuffle_buffer."
                else:
                    cause = " ".join(buffer.problems.format_messages(is_fatal=False))
                raise UserError(f"{loader.source.path} gives no examples. {cause}")
        epochs = self.recipe.epochs or 1
        has_known_length = self.is_fully_read or self.recipe.steps or self.recipe.endless
        if not has_known_length and (epochs % 1 or self.loaders[0].source.weight):
            raise UserError(
                "A stream has no known length for weights or fractional epochs. Set steps."
            )


def prepare_dataset(
    recipe: Recipe,
    source_infos: Sequence[SourceInfo],
    limits: ModelLimits,
    dist_context: DistributedContext,
) -> PreparedDataset:
    """Read and encode `source_infos`: the training sources, then the evaluation sources."""
    context_length = limits.context_length
    if context_length and recipe.max_length and recipe.max_length > context_length:
        raise UserError(
            f"max_length is {recipe.max_length}, but the model's context is {context_length}. "
            "Lower it, or set context."
        )
    if limits.is_encoder_decoder and (
        recipe.train_on == "all" or recipe.chat_template not in (None, "none")
    ):
        raise UserError("An encoder-decoder model learns completions only, with no chat template.")
    configured_length = recipe.max_length or recipe.context
    length_limit = configured_length or context_length or sys.maxsize
    window_length = configured_length or min(
        length_limit, _MAX_DEFAULT_WINDOW_LENGTH, max(recipe.batch_tokens or length_limit, 2)
    )
    has_chats = any(source_info.has_chats for source_info in source_infos)
    has_pairs = any(source_info.has_pairs for source_info in source_infos)
    vocabulary = load_vocabulary(recipe, has_chats, has_pairs, not limits.is_encoder_decoder)
    encoder_class = PreferenceEncoder if recipe.is_preference else RowEncoder
    loaders = []
    for source_info in source_infos:
        encoder = encoder_class(
            recipe,
            source_info.reader.settings,
            source_info.row_function,
            vocabulary,
            limits,
            source_info.has_binary_labels,
        )
        loader = _create_loader(source_info.reader, encoder, window_length, dist_context)
        loaders.append(loader)
        _check_columns(loader)
    buffers = _get_first_buffers(loaders)
    if recipe.defaults_version > 1:
        stop_ids = sorted(stop_id for buffer in buffers for stop_id in buffer.stop_ids)
        vocabulary = replace(vocabulary, stop_ids=[*dict.fromkeys(vocabulary.stop_ids + stop_ids)])

    train_loaders, eval_loaders = loaders[: len(recipe.data)], loaders[len(recipe.data) :]
    if recipe.hold_out:
        train_buffers = _get_first_buffers(train_loaders)
        held_out_rows = select_held_out_rows(train_buffers, recipe)
        for buffer, row_ids in zip(train_buffers, held_out_rows, strict=True):
            buffer.held_out_rows = row_ids
    max_lengths = {window_length if buffer.has_text else length_limit for buffer in buffers}
    has_mixed_lengths = len(max_lengths) > 1 or any(
        buffer.has_text and len(buffer.schema_names) > 1 for buffer in buffers
    )
    max_length = recipe.max_length
    if not (max_length or has_mixed_lengths or sys.maxsize in max_lengths):
        max_length = max_lengths.pop()
    return PreparedDataset(recipe, vocabulary, train_loaders, eval_loaders, max_length)


def _get_first_buffers(loaders: Sequence[SourceLoader]) -> list[ShuffleBuffer]:
    return [loader.first_buffer for loader in loaders]


def _create_loader(
    reader: SourceReader, encoder: RowEncoder, window_length: int, dist_context: DistributedContext
) -> SourceLoader:
    with terminal.show_progress(
        terminal.stderr_console, None, log_interval_seconds=5
    ) as update_progress:

        def report_row_count(row_count: int) -> None:
            update_progress(row_count, f"Preparing {reader.settings.path}: {row_count:,} rows")

        return SourceLoader(reader, encoder, window_length, dist_context, report_row_count)


def _check_columns(loader: SourceLoader) -> None:
    """Templates treat a missing column as empty, but one that all rows lack is a typo."""
    source, buffer = loader.source, loader.first_buffer
    if buffer.columns:
        for name in sorted(get_configured_columns(source)):
            if not find_column(name, buffer.columns):
                raise UserError(f"{source.path}: {describe_missing_column(name, buffer.columns)}")
    if 2 * buffer.promptless_count > buffer.row_count:
        columns = ", ".join(sorted(get_referenced_columns(str(source.prompt))))
        raise UserError(
            f"{source.path}: in {buffer.promptless_count:,} of {buffer.row_count:,} rows, "
            f"every column of the prompt template is missing or empty: {columns}."
        )
