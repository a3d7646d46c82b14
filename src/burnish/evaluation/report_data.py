"""The data that a run stores for its report, in addition to the metrics."""

import heapq
import json
import math
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from burnish.data.dataset import PreparedDataset
from burnish.data.packing import IGNORE_INDEX
from burnish.data.preview import compute_histogram, decode_spans, label_sequences
from burnish.data.sample import TokenSequence
from burnish.data.sampler import SampleReference
from burnish.data.summary import describe_dataset
from burnish.evaluation.comparison import compare_completions, iterate_prompts
from burnish.inference.model_source import ModelSource
from burnish.kernels import device as devices
from burnish.kernels import memory
from burnish.recipe import IN_MEMORY_PATH, ModelOptions, Recipe, parse_byte_size
from burnish.run.directory import Run
from burnish.utils import files, terminal
from burnish.utils.errors import summarize_error

_HIGHEST_LOSS_ROW_COUNT = 10
_ANSWER_COUNT = 4
_MAX_ANSWER_TOKENS = 48
EVALUATION_EXAMPLES_PATH = "notes/evaluation.jsonl"


def _describe_sample(reference: SampleReference, dataset: PreparedDataset) -> dict[str, Any]:
    store, index = reference
    pieces: list[tuple[str, bool]] = []
    for label, sequence in label_sequences(store[index], dataset.recipe.objective):
        if label:
            pieces.append((f"\n\n[{label}]\n" if pieces else f"[{label}]\n", False))
        pieces += decode_spans(sequence, dataset.vocabulary.tokenizer)
    return {"place": str(store.get_location(index)), "pieces": pieces}


def summarize_dataset(dataset: PreparedDataset) -> dict[str, Any]:
    start, bin_width, counts = compute_histogram(dataset.index["max_length"], 30)
    return {
        "summary": describe_dataset(dataset),
        "lengths": {"start": start, "width": bin_width, "counts": counts},
        "example": _describe_sample(dataset.get_first_references(1)[0], dataset),
    }


def has_in_memory_eval_data(recipe: Recipe) -> bool:
    sources = recipe.eval_data or recipe.data
    return recipe.has_eval_data and any(source.path == IN_MEMORY_PATH for source in sources)


def write_evaluation_examples(run: Run, dataset: PreparedDataset) -> None:
    """Store in-memory evaluation data as pre-tokenized rows, so that `burnish eval` can read it."""
    if not has_in_memory_eval_data(dataset.recipe):
        return
    with (
        files.write_atomically(run.path / EVALUATION_EXAMPLES_PATH) as path,
        path.open("w") as file,
    ):
        for store, index in dataset.iterate_eval_references():
            sample, is_encoder_decoder = store[index], dataset.loaders[0].is_encoder_decoder
            rows = [_serialize_sequence(x, is_encoder_decoder) for x in sample.sequences]
            for row, is_chosen in zip(rows, sample.is_chosen, strict=False):
                row["chosen"] = is_chosen
            row = {"sequences": rows} if sample.is_chosen else rows[0]
            print(json.dumps(row | {"weight": sample.weight}), file=file)


def _serialize_sequence(sequence: TokenSequence, is_encoder_decoder: bool) -> dict[str, Any]:
    token_ids, loss_mask = sequence.token_ids, sequence.loss_mask
    input_ids, labels = token_ids, np.where(loss_mask, token_ids, IGNORE_INDEX)
    if is_encoder_decoder:
        input_ids, labels = token_ids[~loss_mask], token_ids[loss_mask]
    return {"input_ids": input_ids.tolist(), "labels": labels.tolist()}


class HighestLossTracker:
    """Tracks the rows whose most recent loss is highest."""

    def __init__(self, dataset: PreparedDataset) -> None:
        self.dataset = dataset
        self.losses: dict[SampleReference, float] = {}  # In descending order of loss.

    def add_losses(self, sample_losses: Iterable[tuple[SampleReference, float]]) -> None:
        self.losses |= {reference: loss for reference, loss in sample_losses if math.isfinite(loss)}
        capacity = 20 * _HIGHEST_LOSS_ROW_COUNT
        self.losses = dict(heapq.nlargest(capacity, self.losses.items(), key=itemgetter(1)))

    def clear(self) -> None:
        self.losses = {}

    def get_rows(self) -> list[dict[str, Any]]:
        return [
            _describe_sample(reference, self.dataset) | {"loss": loss}
            for reference, loss in islice(self.losses.items(), _HIGHEST_LOSS_ROW_COUNT)
        ]


def write_answers(run: Run, comparisons: Sequence[dict[str, Any]]) -> None:
    text_rows = [
        row | {key: row[key].text if row[key] else None for key in ("before", "after")}
        for row in comparisons
    ]
    run.write_note("answers", text_rows)


def generate_report_answers(run: Run, dataset: PreparedDataset) -> None:
    """Answer the first evaluation prompts, if the unsharded model fits in the free memory."""
    recipe, device = dataset.recipe, devices.select_device(dataset.recipe.device)
    has_prompts = recipe.train_on == "answers" and not any(
        loader.first_buffer.has_text for loader in dataset.loaders + dataset.eval_loaders
    )
    if not (recipe.has_eval_data and has_prompts and run.model):
        return
    required_bytes = 3 * sum(file.stat().st_size for file in run.model.glob("*.safetensors"))
    free_bytes = min(memory.get_free_bytes(device), memory.get_free_bytes(torch.device("cpu")))
    if recipe.memory:
        free_bytes = min(free_bytes, parse_byte_size(recipe.memory) - memory.get_used_bytes(device))
    if required_bytes > free_bytes:
        return
    if not (
        prompts := [*islice(iterate_prompts(dataset.iterate_eval_references()), _ANSWER_COUNT)]
    ):
        return
    base_model = None if recipe.scratch else recipe.model
    precision = "fp32" if run.recipe.precision == "fp32" else "auto"
    options = ModelOptions.from_recipe(recipe, method=None, precision=precision)
    model_source = ModelSource(str(run.model), recipe, base_model)
    try:
        comparisons = compare_completions(prompts, _MAX_ANSWER_TOKENS, model_source, options)
        write_answers(run, comparisons)
    except Exception as error:  # The model is saved, so its generation code must not fail the run.
        terminal.print_warning(f"The report has no answers: {summarize_error(error)}")
