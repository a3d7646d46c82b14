"""Dataset statistics and warnings, for the run summary and the preview."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from burnish.data.dataset import PreparedDataset
from burnish.data.diagnostics import ProblemLog, RowProblem
from burnish.data.loader import SourceLoader
from burnish.recipe.settings import OBJECTIVE_KEYS
from burnish.utils.terminal import format_count


def describe_dataset(dataset: PreparedDataset) -> dict[str, str]:
    recipe, index = dataset.recipe, dataset.index
    token_count, trained_count = int(index["length"].sum()), int(index["trained"].sum())
    table = {"Data": "\n".join(map(_describe_source, dataset.loaders))}
    if dataset.vocabulary.template:
        table["Template"] = dataset.vocabulary.template_origin
    scope = "" if dataset.is_fully_read else " in the first buffer"
    max_length = index["max_length"].max()
    table["Examples"] = f"{len(index):,}{scope}; the longest has {max_length:,} tokens"
    if objective := _describe_objective(dataset):
        table["Objective"] = objective
    table["Tokens"] = (
        f"{token_count:,}, of which {trained_count:,} are trained "
        f"({trained_count / token_count:.0%})"
    )
    buffers = [loader.first_buffer for loader in dataset.loaders]
    text_buffers = [buffer for buffer in buffers if buffer.character_count]
    if text_token_count := sum(int(buffer.store.index["length"].sum()) for buffer in text_buffers):
        character_count = sum(buffer.character_count for buffer in text_buffers)
        table["Tokens"] += f"; {character_count / text_token_count:.2f} characters per token"
    weights = np.concatenate([buffer.store.weights for buffer in buffers])
    if (weights != 1).any():
        table["Loss weights"] = f"{weights.min():g} to {weights.max():g}, from the column weight"
    if eval_count := len(dataset.eval_index):
        sources = [*map(_describe_source, dataset.eval_loaders)] or ["held out"]
        table["Evaluation"] = f"{format_count(eval_count, 'example')}: " + "\n".join(sources)
    if recipe.batch_tokens:
        batch_text = f"up to {recipe.batch_tokens:,} tokens"
    else:
        batch_text = format_count(
            recipe.batch_size or 0, "pair" if _has_only_pairs(dataset) else "example"
        )
    if dataset.step_count:
        steps_text = f"{dataset.step_count:,}"
    else:
        steps_text = "until stopped" if recipe.endless else "until the stream ends"
    table["Steps"] = f"{steps_text}, each with {batch_text}"
    return table


def _count_answers(dataset: PreparedDataset) -> Counter[bool]:
    return sum((loader.first_buffer.answer_counts for loader in dataset.loaders), Counter())


def _has_only_pairs(dataset: PreparedDataset) -> bool:
    sample_count = sum(len(loader.first_buffer.store) for loader in dataset.loaders)
    return _count_answers(dataset).total() == 2 * sample_count


def _describe_objective(dataset: PreparedDataset) -> str:
    """Empty for plain supervised fine-tuning."""
    recipe = dataset.recipe
    if recipe.objective == "sft":
        if any(loader.first_buffer.has_rejected for loader in dataset.loaders):
            return "sft, which ignores the rejected answers; objective: dpo trains on the pairs"
        return ""
    settings = {key: getattr(recipe, key) for key in OBJECTIVE_KEYS[recipe.objective]}
    if recipe.uses_reference:
        settings["reference"] = recipe.reference or "the model before training"
    details = [
        f"{key} {value}" if isinstance(value, str) else f"{key} {value:g}"
        for key, value in settings.items()
        if value != "none"
    ]
    text = ", ".join([recipe.objective, *details])
    if recipe.objective == "kto":
        counts = _count_answers(dataset)
        text += f"; {counts[True]:,} desirable and {counts[False]:,} undesirable answers"
    return text


def _describe_label_imbalance(dataset: PreparedDataset) -> Iterator[str]:
    """KTO's paper recommends a weighted ratio of desirable to undesirable answers near 1."""
    recipe, counts = dataset.recipe, _count_answers(dataset)
    if not (counts[True] and counts[False]):
        yield f"Every label is {str(bool(counts[True])).lower()}, so kto learns from one side only."
        return
    ratio = recipe.desirable_weight * counts[True] / (recipe.undesirable_weight * counts[False])
    if not 2 / 3 <= ratio <= 3 / 2:
        key = "undesirable_weight" if ratio > 1 else "desirable_weight"
        yield (
            f"There are {counts[True]:,} desirable and {counts[False]:,} undesirable answers. To "
            f"balance them, set {key} to {getattr(recipe, key) * max(ratio, 1 / ratio):.2g}."
        )


def _describe_source(loader: SourceLoader) -> str:
    source, buffer = loader.source, loader.first_buffer
    text = f"{source.path} {source.split}" if source.split else source.path
    text += f" as {' and '.join(buffer.schema_names)}"
    if source.weight:
        text += f", weight {source.weight:g}"
    file_names = [file.name for file in loader.reader.files]
    unused_columns = [column for column in buffer.columns if column not in buffer.used_columns]
    for label, names in (
        (f"{len(file_names):,} files", file_names if len(file_names) > 1 else []),
        ("unused columns", unused_columns),
        ("excluded files", loader.reader.excluded_files),
    ):
        if names:
            text += f"; {label}: {', '.join(names[:10])}"
        if len(names) > 10:
            text += ", ..."
    return text


def list_row_problems(dataset: PreparedDataset) -> Iterator[str]:
    """Yield the non-fatal problems of individual rows."""
    for loader in dataset.loaders + dataset.eval_loaders:
        yield from loader.first_buffer.problems.format_messages(is_fatal=False)


def list_dataset_warnings(dataset: PreparedDataset) -> Iterator[str]:
    """Yield all non-fatal problems, including duplicates and data leakage."""
    yield from list_row_problems(dataset)
    for loader in dataset.loaders if dataset.recipe.is_preference else ():
        buffer = loader.first_buffer
        unused_columns = [name for name in buffer.columns if name not in buffer.used_columns]
        if unused_columns and "chosen" in buffer.schema_names and not dataset.vocabulary.template:
            yield (
                f"{loader.source.path}: the prompt is the common start of chosen and rejected. "
                f"If it is in a column such as {unused_columns[0]!r}, name that with --prompt."
            )
    if dataset.recipe.objective == "kto" and len(dataset.index):
        yield from _describe_label_imbalance(dataset)
    context_length = dataset.recipe.context
    max_length = int(dataset.index["max_length"].max(initial=0))
    if context_length and max_length < 0.9 * context_length:
        yield (
            f"No example reaches past position {max_length:,}, "
            f"though context is {context_length:,}."
        )
    hashes = dataset.index["hash"]
    is_duplicate = np.ones(len(hashes), bool)
    is_duplicate[np.unique(hashes, return_index=True)[1]] = False
    is_leaked = np.isin(hashes, dataset.eval_index["hash"])
    problems = ProblemLog()
    start = 0
    for loader in dataset.loaders:
        indices = loader.first_buffer.get_sequence_indices()
        for mask, message in (
            (is_duplicate, "A duplicate of an earlier example; trained on again."),
            (
                is_leaked,
                "Also in the evaluation data; this data leakage lowers the evaluation loss.",
            ),
        ):
            problem = RowProblem(message)
            for index in indices[mask[start : start + len(indices)]].tolist():
                problems.add(problem, loader.first_buffer.store.get_location(index))
        start += len(indices)
    yield from problems.format_messages(is_fatal=False)
