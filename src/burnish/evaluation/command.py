"""`burnish eval`: a saved model's loss on a dataset, and metrics of its generated answers."""

import math
import re
from dataclasses import replace
from typing import Any

from burnish.data.dataset import PreparedDataset, prepare_dataset
from burnish.data.encoder import ModelLimits
from burnish.data.inspection import inspect_sources
from burnish.data.sample import create_samples
from burnish.data.sampler import SampleReference
from burnish.data.summary import list_row_problems
from burnish.evaluation.comparison import compare_completions, iterate_prompts
from burnish.evaluation.losses import compute_eval_loss
from burnish.evaluation.metrics import compile_pattern, compute_metrics, extract_match
from burnish.evaluation.report_data import (
    write_answers,
)
from burnish.evaluation.settings import build_eval_recipe, find_starting_model
from burnish.inference.criterion import create_criterion
from burnish.inference.model_source import ModelSource
from burnish.kernels import device as devices
from burnish.model.config import get_model_limits, read_config
from burnish.objectives import create_objective
from burnish.parallel.builder import build_strategy, load_frozen_runner
from burnish.planning.frozen_model import FrozenModel, find_frozen_model
from burnish.planning.job import plan_job
from burnish.recipe import ModelOptions, Recipe
from burnish.recipe.commands import EvalOptions
from burnish.recipe.settings import OBJECTIVE_KEYS
from burnish.reporting.report import write_report
from burnish.run.digests import hash_sequences
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import TrainingError, UserError

_DATA_INDEPENDENT_KEYS = {"precision", "device", "compile", "memory", "trust_remote_code"}
_DATA_INDEPENDENT_KEYS |= {key for keys in OBJECTIVE_KEYS.values() for key in keys}
_REPORT_ANSWER_COUNT = 12
_OBJECTIVE_METRIC_LABELS = {
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "kl": "KL estimate",
}
_METRIC_LABELS = {
    "exact_match": "Exact match",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "valid_json": "Valid JSON",
    "stopped": "Ended with a stop token",
}


def _require_unchanged_eval_data(
    model_source: ModelSource, overrides: dict[str, Any], dataset: PreparedDataset
) -> None:
    """In changed data, a held-out fraction would select rows that the run has trained on."""
    expected_digest = model_source.get_run_state().get("digests", {}).get("evaluation")
    if not expected_digest or overrides.keys() - _DATA_INDEPENDENT_KEYS:
        return
    actual_digest = hash_sequences(dataset.eval_index if dataset.recipe.hold_out else dataset.index)
    if actual_digest != expected_digest:
        raise UserError(
            f"The run's evaluation examples in {dataset.recipe.data[0].path} have changed. Restore "
            "them, or name the rows to evaluate on with --data."
        )


def _prepare_eval_data(
    recipe: Recipe, limits: ModelLimits
) -> tuple[PreparedDataset, list[SampleReference]]:
    source_infos = inspect_sources(recipe, is_eval=not recipe.hold_out)
    dataset = prepare_dataset(recipe, source_infos, limits, DistributedContext())
    dataset.close()  # All rows have been read.
    dataset.require_valid()
    if recipe.hold_out:
        return dataset, [*dataset.iterate_eval_references()]
    return dataset, dataset.get_first_references(None)


def evaluate_model(
    model_source: ModelSource, overrides: dict[str, Any], options: EvalOptions
) -> dict[str, Any]:
    recipe = build_eval_recipe(model_source, overrides)
    if options.by_position and recipe.is_preference:
        raise UserError(f"{recipe.objective} has no loss by position. Add --objective sft.")
    pattern = compile_pattern(options.pattern)
    model_options = ModelOptions.from_recipe(recipe, method=None, quantize="none")
    config = read_config(model_options)
    limits = get_model_limits(config, model_options)
    dataset, references = _prepare_eval_data(recipe, limits)
    _require_unchanged_eval_data(model_source, overrides, dataset)
    if options.generate and any(loader.first_buffer.has_text for loader in dataset.loaders):
        raise UserError(
            "--generate needs prompts, and this is plain text. Set prompt and completion."
        )
    for message in list_row_problems(dataset):
        terminal.print_warning(message)
    frozen_model = find_frozen_model(recipe, config, dataset)
    if recipe.uses_reference and not frozen_model:
        frozen_model = find_starting_model(model_source, recipe)
    results, loss_precision = _evaluate_loss(
        model_options, config, dataset, frozen_model, references[: options.limit]
    )
    if options.generate:
        if recipe.train_on == "all":
            answers_recipe = recipe.model_copy(update={"train_on": "answers"})
            references = _prepare_eval_data(answers_recipe, limits)[1]
        if not (prompts := [*iterate_prompts(references[: options.limit])]):
            raise UserError("--generate needs reference answers, and every label is false.")
        if loss_precision == "fp32":
            model_options = replace(model_options, precision="fp32")
        comparisons = compare_completions(
            prompts, options.max_new_tokens, model_source, model_options
        )
        results |= _evaluate_answers(model_source, comparisons, pattern)
    return results


def _evaluate_loss(
    options: ModelOptions,
    config: Any,
    dataset: PreparedDataset,
    frozen_model: FrozenModel | None,
    references: list[SampleReference],
) -> tuple[dict[str, Any], str]:
    """Return the loss metrics, and the precision that they were computed in."""
    # The planner treats an evaluation as a single step over all of its sequences.
    single_step_recipe = dataset.recipe.model_copy(update={"batch": len(references), "steps": 1})
    dist_context, probe_samples = (
        DistributedContext(),
        create_samples(dataset.get_probe_sequences()),
    )
    job = plan_job(
        options,
        config,
        replace(dataset, recipe=single_step_recipe),
        dist_context,
        frozen_model=frozen_model,
    )
    with devices.configure_process(job.inputs.device, job.plan.peak_bytes, options.memory):
        job, _, strategy = build_strategy(
            job, probe_samples, dist_context, options.precision == "auto"
        )
        objective = create_objective(dataset.recipe, dataset.max_length)
        frozen_runner = load_frozen_runner(job, probe_samples)
        criterion = create_criterion(objective, job, strategy, frozen_runner)
        with terminal.show_progress(
            terminal.stderr_console, len(references) + 1, log_interval_seconds=10
        ) as update_progress:
            completed_count = 0

            def advance_progress(sample_losses: list[Any]) -> None:
                nonlocal completed_count
                completed_count += len(sample_losses)
                text = f"{completed_count:,} of {len(references):,} examples"
                update_progress(completed_count, text)

            result = compute_eval_loss(strategy, criterion, references, advance_progress)
    if not math.isfinite(result.loss):
        raise TrainingError("The model's loss is not finite. Try precision: fp32.")
    metrics: dict[str, Any] = {"loss": result.loss, **result.metrics}
    if dataset.recipe.objective == "sft":
        metrics["perplexity"] = math.exp(min(result.loss, 700))
    else:
        metrics["objective"] = dataset.recipe.objective
    metrics |= {"trained_tokens": result.trained_token_count, "examples": len(references)}
    if not dataset.recipe.is_preference:
        metrics["loss_by_position"] = result.loss_by_position
    return metrics, job.inputs.options.precision


def _evaluate_answers(
    model_source: ModelSource, comparisons: list[dict[str, Any]], pattern: re.Pattern[str] | None
) -> dict[str, Any]:
    """Score the rows from `compare_completions`, and add the first of them to the run's report."""
    reference_texts = [row["reference"] for row in comparisons]
    if unmatched_count := sum(extract_match(text, pattern) is None for text in reference_texts):
        terminal.print_warning(
            f"The pattern is not in {unmatched_count:,} of the references, which count as "
            "mismatches."
        )
    completions = [row["after"] for row in comparisons]
    results: dict[str, Any] = compute_metrics(completions, reference_texts, pattern)
    if model_source.base_model:
        base_completions = [row["before"] for row in comparisons]
        results["base"] = compute_metrics(base_completions, reference_texts, pattern)
    elif model_source.recipe and not model_source.recipe.scratch:
        terminal.print_warning(
            f"{model_source.recipe.adapter or model_source.recipe.model} has changed or is "
            "missing, so there is no base to compare."
        )
    if run := model_source.run:
        try:
            write_answers(run, comparisons[:_REPORT_ANSWER_COUNT])
            write_report([run], run.path / "report.html")
        except TrainingError as error:
            terminal.print_warning(f"The report is not updated. {error}")
    results["answers"] = []
    for row in comparisons:
        texts = {
            "prompt": row["prompt"],
            "reference": row["reference"],
            "answer": row["after"].text,
        }
        if model_source.base_model:
            texts["base"] = row["before"].text
        results["answers"].append(texts)
    return results


def print_evaluation(results: dict[str, Any], by_position: bool) -> None:
    for row in results.get("answers", [])[:3]:
        terminal.print_table(
            {key.capitalize(): terminal.truncate_middle(text.strip()) for key, text in row.items()}
        )
        terminal.print_message("")
    rows = {
        "Examples": f"{results['examples']:,}, with {results['trained_tokens']:,} trained tokens",
        "Loss": f"{results['loss']:.4f}",
    }
    if "perplexity" in results:
        rows["Perplexity"] = format(results["perplexity"], ".2f" if results["loss"] < 20 else ".2e")
    else:
        rows["Loss"] += f" ({results['objective']})"
    for key, label in _OBJECTIVE_METRIC_LABELS.items():
        if key in results:
            rows[label] = f"{results[key]:.4f}"
    if by_position:
        for position_range, loss in results.get("loss_by_position", {}).items():
            rows[f"Positions {position_range}"] = f"{loss:.4f}"
    if "answers" in results:
        columns = [results["base"], results] if "base" in results else [results]
        rows[""] = "  base   tuned" if "base" in results else ""
        for key, label in _METRIC_LABELS.items():
            rows[label] = "  ".join(f"{column[key]:6.1%}" for column in columns)
    terminal.print_table(rows)
