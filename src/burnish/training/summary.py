"""The summary table that a run prints before its first step."""

from burnish.data.dataset import PreparedDataset
from burnish.data.summary import describe_dataset
from burnish.kernels import device as devices
from burnish.model.adapters import describe_adapted_modules
from burnish.model.config import read_config
from burnish.model.context_extension import get_context_length
from burnish.model.load import describe_parameters
from burnish.planning.inputs import DataStatistics
from burnish.planning.job import PlannedJob, plan_job_without_data
from burnish.recipe import ModelOptions, Recipe
from burnish.run.checkpoint import Checkpoint
from burnish.training.defaults import apply_stored_quantization
from burnish.utils import terminal


def _describe_method(recipe: Recipe) -> str:
    has_adapter = recipe.method != "full"
    details: list[str] = [recipe.method]
    if has_adapter:
        details.append(f"rank {recipe.lora.rank}")
    if has_adapter and recipe.quantize == "nf4":
        details.append("QLoRA on nf4 weights")
    elif recipe.quantize != "none":
        details.append(f"on {recipe.quantize} weights")
    if recipe.scratch:
        details.append("from random weights")
    return ", ".join(details)


def print_summary(
    planned_job: PlannedJob,
    recipe: Recipe,
    dataset: PreparedDataset | None = None,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Without `dataset`, prints only the model and its memory plan."""
    inputs = planned_job.inputs
    revision_suffix = f" at {recipe.revision[:12]}" if recipe.revision else ""
    rows = {
        "Model": f"{recipe.model}{revision_suffix} ({_describe_method(recipe)})",
        "Parameters": describe_parameters(inputs.model),
    }
    if recipe.adapter:
        rows["Continuing"] = recipe.adapter
    if adapted_modules := describe_adapted_modules(inputs.model):
        rows["Adapted"] = adapted_modules
    if recipe.context:
        rope = getattr(planned_job.config.get_text_config(), "rope_parameters", None) or {}
        rope = rope.get("full_attention", rope)
        rows["Context"] = f"{recipe.context:,} tokens" + "".join(
            f", {key} {rope[key]}" for key in ("rope_type", "factor", "rope_theta") if key in rope
        )
    if dataset:
        warmup = f"after {terminal.format_count(recipe.warmup or 0, 'step')} of warmup"
        rows |= describe_dataset(dataset)
        rows["Optimizer"] = f"{recipe.optimizer}, lr {recipe.lr:g}, {recipe.schedule} {warmup}"
    device_name = devices.describe_device(inputs.device) if dataset else inputs.device.type
    rows["Device"] = f"{device_name}; {inputs.options.precision}"
    rows["Engine"] = str(planned_job.plan.restrict_runner_config(inputs.runner_config))
    rows |= planned_job.plan.describe(planned_job.resources.memory_limit)
    if dataset:
        rows["Out"] = str(recipe.out)
    if checkpoint:
        rows["Resuming"] = f"after step {checkpoint.step:,}, from {checkpoint.path}"
    terminal.print_table(rows)


def print_memory_plan(recipe: Recipe) -> float:
    """Return the peak bytes, if every sequence has the maximum length and is fully trained."""
    config = read_config(ModelOptions.from_recipe(recipe))
    max_length = (
        recipe.max_length or recipe.context or min(get_context_length(config) or 2048, 2048)
    )
    if recipe.is_preference:  # A pair, neither of whose sequences shares a prompt.
        max_length *= 2
    recipe = apply_stored_quantization(recipe, config)
    tokens_per_step = recipe.batch_tokens or max_length * (recipe.batch_size or 1)
    statistics = DataStatistics(max_length, max_length, tokens_per_step)
    planned_job = plan_job_without_data(recipe, config, statistics)
    print_summary(planned_job, recipe)
    return planned_job.plan.peak_bytes
