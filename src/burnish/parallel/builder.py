"""Load a planned job's model onto this rank's device, falling back until it passes its checks."""

import gc
from collections.abc import Sequence
from dataclasses import replace

import torch

from burnish.data.sample import Sample
from burnish.kernels import memory
from burnish.model.fast_runner import FastRunner
from burnish.model.kernel_selection import get_row_padding
from burnish.model.load import LoadedModel, load_model, untie_output_head
from burnish.model.placement import Placement
from burnish.model.runner import ModelRunner
from burnish.parallel.precision_check import is_precision_sufficient
from burnish.parallel.runner_selection import select_runner_config
from burnish.parallel.strategy import ParallelStrategy
from burnish.planning.job import PlannedJob
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import UserError


def build_strategy(
    job: PlannedJob,
    probe_samples: Sequence[Sample],
    dist_context: DistributedContext,
    allows_fp32_fallback: bool,
) -> tuple[PlannedJob, LoadedModel, ParallelStrategy]:
    """The returned job has the runner configuration and the precision that are in use."""
    while True:
        inputs, options = job.inputs, job.inputs.options
        placement = Placement(
            inputs.dtype,
            inputs.device,
            options.quantize,
            inputs.packs_weights,
            row_padding=get_row_padding(options, inputs.runner_config.kernels),
        )
        job = job.replace_runner_config(select_runner_config(job, placement, dist_context))
        loaded_model, strategy = _load_strategy(job, placement, dist_context)
        if inputs.dtype == torch.float32 or is_precision_sufficient(strategy, probe_samples):
            break
        del loaded_model, strategy
        gc.collect()
        job = _increase_precision(job, allows_fp32_fallback)
    runner = strategy.runner
    if isinstance(runner, FastRunner) and "cuda_graphs" in runner.backend.kernels:
        # Not earlier, since the precision check changes what the layers compute.
        runner.stack.enable_graphs(job.plan.micro_batch_tokens)
    return job, loaded_model, strategy


def load_frozen_runner(job: PlannedJob, probe_samples: Sequence[Sample]) -> ModelRunner | None:
    """Load the job's teacher or named reference, if it has one. Each rank holds all of it."""
    if not (frozen_job := job.create_frozen_job()):
        return None
    return build_strategy(frozen_job, probe_samples, DistributedContext(), True)[2].runner


def _load_strategy(
    job: PlannedJob, placement: Placement, dist_context: DistributedContext
) -> tuple[LoadedModel, ParallelStrategy]:
    inputs, plan, strategy_class = job.inputs, job.plan, ParallelStrategy
    if plan.dims.strategy == "fsdp":
        from burnish.parallel.fsdp import FSDPStrategy, create_shard_function

        # Adapters are small, and the frozen weights beside them are stored in their final type.
        is_fully_trained = inputs.options.method == "full" and inputs.runner_config.is_fast
        gather_dtype = inputs.dtype if is_fully_trained and inputs.dtype != torch.float32 else None
        shard_module = create_shard_function(plan.dims, inputs.device, gather_dtype)
        placement = replace(placement, shard_module=shard_module, row_padding=0)
        strategy_class = FSDPStrategy
    elif plan.dims.strategy == "pipeline":
        from burnish.parallel.pipeline import PipelineStrategy

        stage = dist_context.rank % plan.dims.partition_count
        placement = replace(placement, stage_layers=plan.stage_layers[stage])
        strategy_class = PipelineStrategy
    assert job.vocabulary
    memory.release_memory()
    loaded_model = load_model(inputs.options, job.config, job.vocabulary)
    if not loaded_model.has_tied_embeddings:
        untie_output_head(inputs.model)
    # These barriers have a long timeout, unlike the devices' first collective.
    dist_context.all_gather(None)
    runner = inputs.runner_config.build_runner(loaded_model.model, placement)
    dist_context.all_gather(None)
    strategy = strategy_class(runner, plan, dist_context)
    memory.release_memory()
    return loaded_model, strategy


def _increase_precision(job: PlannedJob, allows_fp32_fallback: bool) -> PlannedJob:
    runner_config = job.inputs.runner_config
    if runner_config.uses_int8_matmul:
        return job.replace_runner_config(replace(runner_config, uses_int8_matmul=False))
    problem = f"In {job.inputs.options.precision}, rounding errors dominate this model's results"
    if not allows_fp32_fallback:
        raise UserError(f"{problem}. Set precision to fp32 or auto.")
    terminal.print_warning(f"{problem}, so it runs in fp32.")
    return replace(job, inputs=job.inputs.replace_precision("fp32"))
