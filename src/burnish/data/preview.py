"""Print the training sequences with their loss masks, for `burnish preview`."""

import json
from collections.abc import Iterator
from itertools import groupby, islice, zip_longest
from typing import Any, TextIO

import numpy as np
from rich.text import Text

from burnish.data.dataset import PreparedDataset
from burnish.data.loader import ShuffleBuffer
from burnish.data.sample import Sample, TokenSequence
from burnish.data.summary import describe_dataset, list_dataset_warnings
from burnish.utils import terminal


def _iterate_in_file_order(dataset: PreparedDataset) -> Iterator[tuple[ShuffleBuffer, int]]:
    for loader in dataset.loaders:
        for buffer in loader.iterate_buffers(0):
            if buffer is not loader.first_buffer:
                report_stream_problems(buffer)
            yield from ((buffer, index) for index in buffer.get_sequence_indices().tolist())


def report_stream_problems(buffer: ShuffleBuffer) -> None:
    """Warn about a buffer that is read during training, when invalid rows do not abort the run."""
    for message in buffer.problems.format_messages(is_fatal=False):
        terminal.print_warning(message)
    for message in buffer.problems.format_messages(is_fatal=True):
        terminal.print_warning(f"Skipped: {message}")


def print_json(dataset: PreparedDataset, file: TextIO) -> None:
    dataset.require_valid()
    for warning in list_dataset_warnings(dataset):
        terminal.print_warning(warning)
    for example_index, (buffer, index) in enumerate(_iterate_in_file_order(dataset)):
        sample = buffer.store[index]
        for sequence, is_chosen in zip_longest(sample.sequences, sample.is_chosen):
            loss_mask = sequence.loss_mask.view(np.uint8).tolist()
            record = {"input_ids": sequence.token_ids.tolist(), "trained": loss_mask}
            if is_chosen is not None:
                record |= {"example": example_index, "chosen": is_chosen}
            print(json.dumps(record), file=file)


def print_preview(dataset: PreparedDataset, sequence_count: int) -> None:
    console = terminal.stdout_console
    if len(dataset.index):
        has_color = console.color_system is not None and not console.no_color
        terminal.print_message(
            f"Trained tokens are {'green' if has_color else 'between [[ and ]]'}.\n"
        )
        for buffer, index in islice(_iterate_in_file_order(dataset), max(sequence_count, 0)):
            for label, sequence in label_sequences(buffer.store[index], dataset.recipe.objective):
                location = ", ".join(filter(None, [str(buffer.store.get_location(index)), label]))
                counts = f"{len(sequence):,} tokens, {sequence.trained_token_count:,} trained"
                heading = terminal.escape_control_characters(f"--- {location}: {counts}")
                console.print(heading, style="bold")
                tokenizer = dataset.vocabulary.tokenizer
                console.print(_highlight_loss_mask(sequence, tokenizer, has_color))
        terminal.print_message("\nLengths in tokens")
        for line in _format_histogram(dataset.index["max_length"]):
            terminal.print_message(line)
        terminal.print_message("")
        terminal.print_table(describe_dataset(dataset))
    for warning in list_dataset_warnings(dataset):
        terminal.print_warning(warning, console)
    dataset.require_valid()


def label_sequences(sample: Sample, objective: str) -> list[tuple[str, TokenSequence]]:
    """Pair each sequence with the name of its answer, which is empty for supervised data."""
    names = ("undesirable", "desirable") if objective == "kto" else ("rejected", "chosen")
    labels = [names[is_chosen] for is_chosen in sample.is_chosen] or [""]
    return [*zip(labels, sample.sequences, strict=True)]


def decode_spans(sequence: TokenSequence, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """Yield (text, is_trained) for each span of equal `loss_mask`. Long texts are truncated."""
    start = 0
    for is_trained, span in groupby(sequence.loss_mask.tolist()):
        stop = start + len([*span])
        # Decode with the preceding token, since some tokenizers drop a text's leading space.
        prefix_start = max(start - 1, 0)
        prefix = tokenizer.decode(sequence.token_ids[prefix_start:start].tolist())
        text = tokenizer.decode(sequence.token_ids[prefix_start:stop].tolist())
        yield terminal.truncate_middle(text[len(prefix) :]), is_trained
        start = stop


def _highlight_loss_mask(sequence: TokenSequence, tokenizer: Any, has_color: bool) -> Text:
    highlighted = Text()
    for text, is_trained in decode_spans(sequence, tokenizer):
        text = terminal.escape_control_characters(text)
        if is_trained and not has_color:
            text = f"[[{text}]]"
        highlighted.append(text, "green" if is_trained else "dim")
    return highlighted


def compute_histogram(lengths: np.ndarray, bin_count: int) -> tuple[int, int, list[int]]:
    """Return the first bin's lower bound, the bin width, and the count in each bin."""
    min_length = int(lengths.min())
    bin_width = -(-(int(lengths.max()) - min_length + 1) // bin_count)
    return min_length, bin_width, np.bincount((lengths - min_length) // bin_width).tolist()


def _format_histogram(lengths: np.ndarray) -> Iterator[str]:
    min_length, bin_width, counts = compute_histogram(lengths, 10)
    for index, count in enumerate(counts):
        bin_start = min_length + index * bin_width
        bar = "#" * -(-40 * count // max(counts))
        yield f"{bin_start:>7,} to {bin_start + bin_width - 1:<7,} {bar} {count:,}"
