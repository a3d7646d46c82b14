"""Plan a job for the devices and the free memory of this machine, without loading weights."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from burnish.data.dataset import PreparedDataset
from burnish.kernels import device as devices
from burnish.kernels import memory
from burnish.kernels.portable.quantization import require_bitsandbytes
from burnish.kernels.profiles import get_device_profile
from burnish.model.embeddings import VocabularyInfo
from burnish.model.families import create_model_spec
from burnish.model.fast_runner import can_share_prefixes
from burnish.model.load import load_meta_model
from burnish.model.runner_config import RunnerConfig, propose_runner_config
from burnish.planning.frozen_model import FrozenModel, find_frozen_model
from burnish.planning.inputs import DataStatistics, ParallelDims, PlanInputs
from burnish.planning.planner import Plan, Resources, select_plan
from burnish.planning.suggestions import create_memory_error
from burnish.recipe import ModelOptions, Recipe, parse_byte_size
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext

_USABLE_FRACTION = 0.9  # Of the free memory.


@dataclass(frozen=True)
class PlannedJob:
    config: Any
    vocabulary: VocabularyInfo | None
    inputs: PlanInputs
    resources: Resources
    # From the checkpoint that is resumed: its dimensions and micro-batch size, and its GPU kernels.
    stored_partition: tuple[ParallelDims, int] | None = None
    stored_kernels: dict[str, Any] | None = None
    frozen_model: FrozenModel | None = None

    @cached_property
    def plan(self) -> Plan:
        """Raises `UserError` unless it fits the free memory or the setting `memory`."""
        plan = select_plan(self.inputs, self.resources, self.stored_partition)
        memory_setting = self.inputs.options.memory
        limit = parse_byte_size(memory_setting) if memory_setting else self.resources.memory_limit
        if plan.peak_bytes > max(limit, self.resources.memory_limit):
            raise create_memory_error(
                self.inputs,
                replace(self.resources, memory_limit=limit),
                plan,
                lambda options: load_meta_model(options, self.config, self.vocabulary),
            )
        return plan

    def create_frozen_job(self) -> "PlannedJob | None":
        """The job that loads `frozen_model`, whose memory is already part of this job's plan."""
        if not (self.frozen_model and self.inputs.frozen_inputs):
            return None
        config, vocabulary = self.frozen_model.config, self.frozen_model.vocabulary
        return PlannedJob(config, vocabulary, self.inputs.frozen_inputs, Resources(1, 1, math.inf))

    def replace_runner_config(self, runner_config: RunnerConfig) -> "PlannedJob":
        if runner_config == self.inputs.runner_config:
            return self
        return replace(self, inputs=replace(self.inputs, runner_config=runner_config))


def plan_job(
    options: ModelOptions,
    config: Any,
    dataset: PreparedDataset,
    dist_context: DistributedContext,
    stored_partition: tuple[ParallelDims, int] | None = None,
    stored_kernels: dict[str, Any] | None = None,
    frozen_model: FrozenModel | None = None,
) -> PlannedJob:
    """For the rank with the least free memory."""
    device = devices.select_device(options.device)
    vocabulary = VocabularyInfo.from_dataset(dataset)
    statistics = DataStatistics.from_dataset(dataset)
    world_size, local_world_size = dist_context.world_size, dist_context.local_world_size
    token_count = statistics.tokens_per_step * (dataset.step_count or math.inf) / world_size
    inputs = _create_plan_inputs(options, config, vocabulary, statistics, token_count, device)
    if inputs.runner_config.is_fast:
        spec, kernels = create_model_spec(inputs.model), inputs.runner_config.kernels
        statistics = DataStatistics.from_dataset(dataset, can_share_prefixes(config, spec, kernels))
        inputs = replace(inputs, statistics=statistics)
    inputs = _add_second_model(inputs, dataset.recipe, frozen_model, token_count, dataset)
    for model_inputs in filter(None, (inputs, inputs.frozen_inputs)):
        if model_inputs.options.quantize == "nf4":
            require_bitsandbytes("quantize: nf4")
    if world_size == 1:  # A dry run plans for processes that it does not start.
        world_size = local_world_size = options.devices or 1
    free_bytes = _USABLE_FRACTION * memory.get_free_bytes(device)
    if not get_device_profile(device).has_own_memory:
        free_bytes /= local_world_size
    limit = inputs.process_bytes + free_bytes
    if options.memory:
        limit = min(limit, parse_byte_size(options.memory))
    rank_values = inputs.options.precision, inputs.process_bytes, limit, local_world_size
    precisions, process_bytes, limits, local_world_sizes = zip(
        *dist_context.all_gather(rank_values), strict=True
    )
    precision = max(precisions, key=["bf16", "fp16", "fp32"].index)
    inputs = replace(inputs, process_bytes=max(process_bytes)).replace_precision(precision)
    resources = Resources(world_size, min(local_world_sizes), min(limits))
    job = PlannedJob(
        config, vocabulary, inputs, resources, stored_partition, stored_kernels, frozen_model
    )
    if job.plan.peak_bytes > resources.memory_limit:
        available = terminal.format_bytes(resources.memory_limit)
        terminal.print_warning(f"The run fits memory, but only {available} is available now.")
    return job


def plan_job_without_data(recipe: Recipe, config: Any, statistics: DataStatistics) -> PlannedJob:
    """For the devices that `recipe` names. With `memory`, this machine need not have them."""
    options = ModelOptions.from_recipe(recipe)
    device = torch.device(devices.resolve_device_type(options.device))
    inputs = _create_plan_inputs(options, config, None, statistics, math.inf, device)
    inputs = _add_second_model(inputs, recipe, find_frozen_model(recipe, config, None), math.inf)
    if options.memory:
        limit: float = parse_byte_size(options.memory)
    else:
        free_bytes = memory.get_free_bytes(devices.select_device(options.device))
        limit = inputs.process_bytes + _USABLE_FRACTION * free_bytes
    world_size = options.devices or 1
    return PlannedJob(config, None, inputs, Resources(world_size, min(world_size, 8), limit))


def _add_second_model(
    inputs: PlanInputs,
    recipe: Recipe,
    frozen_model: FrozenModel | None,
    token_count: float,
    dataset: PreparedDataset | None = None,
) -> PlanInputs:
    """Add the teacher or the reference that `recipe`'s objective needs."""
    if frozen_model:
        frozen_inputs = _create_plan_inputs(
            replace(frozen_model.options, precision=inputs.options.precision),
            frozen_model.config,
            frozen_model.vocabulary,
            inputs.statistics,
            token_count,
            inputs.device,
        )
        inputs = replace(inputs, frozen_inputs=frozen_inputs, is_distilling=frozen_model.is_teacher)
        if frozen_model.is_teacher:
            return inputs
        # A frozen model has no int8 matmuls, so the policy's would bias the log-ratios.
        return replace(inputs, runner_config=replace(inputs.runner_config, uses_int8_matmul=False))
    if not recipe.uses_reference:
        return inputs
    is_known_in_advance = not (
        recipe.endless or any(source.function for source in map(recipe.resolve_source, recipe.data))
    )
    if recipe.method == "full" and is_known_in_advance and (not dataset or dataset.is_fully_read):
        return replace(inputs, reference_source="stored scores")
    # Skipping the adapters' matmuls changes the rounding, which is negligible only in fp32.
    is_new_lora = recipe.method == "lora" and not recipe.adapter
    if is_new_lora and inputs.dtype == torch.float32 and not inputs.runner_config.uses_int8_matmul:
        return replace(inputs, reference_source="disabled adapters")
    return replace(inputs, reference_source="initial weights")


def _create_plan_inputs(
    options: ModelOptions,
    config: Any,
    vocabulary: VocabularyInfo | None,
    statistics: DataStatistics,
    token_count: float,
    device: torch.device,
) -> PlanInputs:
    precision = options.precision
    if precision == "auto":
        precision = devices.get_default_precision(device)
    model, dtype = load_meta_model(options, config, vocabulary), devices.DTYPES[precision]
    runner_config = propose_runner_config(model, options, token_count, dtype, device)
    memory.release_memory()
    options, process_bytes = replace(options, precision=precision), memory.get_used_bytes(device)
    return PlanInputs(model, options, statistics, runner_config, dtype, device, process_bytes)
