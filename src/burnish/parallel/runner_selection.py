"""Tune and check the runner on each rank's device, and agree on one configuration."""

import gc
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from burnish.kernels.cuda.config import KernelConfig
from burnish.kernels.cuda.tuning import describe_environment
from burnish.kernels.profiles import get_device_profile
from burnish.model.kernel_selection import are_graphs_faster, tune_attention
from burnish.model.placement import Placement
from burnish.model.runner_config import RunnerConfig, verify_runner_config
from burnish.planning.job import PlannedJob
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import summarize_error


def serialize_kernels(
    kernels: KernelConfig, dtype: torch.dtype, device: torch.device
) -> dict[str, Any] | None:
    """For a checkpoint. Kernels round differently, so an exact resume needs the same ones."""
    if not get_device_profile(device).has_gpu_kernels:
        return None
    return {"environment": describe_environment(dtype, device), **kernels.to_json()}


def select_runner_config(
    job: PlannedJob, placement: Placement, dist_context: DistributedContext
) -> RunnerConfig:
    inputs, stored = job.inputs, job.stored_kernels
    kernels = job.plan.restrict_runner_config(inputs.runner_config).kernels
    has_gpu_kernels = get_device_profile(inputs.device).has_gpu_kernels
    is_restored = False
    if stored and has_gpu_kernels:
        is_restored = stored["environment"] == describe_environment(inputs.dtype, inputs.device)
    if stored and is_restored:
        previous = KernelConfig.from_json(stored)
        kernels = replace(kernels, tiles=previous.tiles).exclude(kernels.names - previous.names)
    elif inputs.options.method is None and "tree_attention" in kernels:
        kernels = kernels.exclude(["flash_attention"])  # An evaluation is too short to tune for.
    elif has_gpu_kernels and "tree_attention" in kernels:
        kernels = dist_context.run_on_main_rank(
            lambda: _try_tuning_attention(inputs.model, replace(placement, kernels=kernels))
        )
    proposed = replace(inputs.runner_config, kernels=kernels)
    verified = verify_runner_config(proposed, job.config, inputs.options, placement)
    runner_config = _intersect_configs(dist_context.all_gather(verified))
    if "cuda_graphs" in runner_config.kernels and not is_restored:
        runner_config = _exclude_slow_graphs(runner_config, job, placement)
    if has_gpu_kernels:
        gc.collect()  # The reduced models have reference cycles.
    return runner_config


def _intersect_configs(configs: list[RunnerConfig]) -> RunnerConfig:
    """The configuration that passed the check on every rank."""
    common = min(
        configs, key=lambda x: (x.is_fast, x.is_compiled, x.uses_int8_matmul, len(x.kernels.names))
    )
    for config in configs:
        common = common.exclude_kernels(common.kernels.names - config.kernels.names)
    return common


def _exclude_slow_graphs(
    runner_config: RunnerConfig, job: PlannedJob, placement: Placement
) -> RunnerConfig:
    placement = replace(placement, kernels=runner_config.kernels)
    functions = runner_config.get_check_functions()
    token_count = round(min(job.plan.micro_batch_tokens, job.inputs.statistics.tokens_per_step))
    try:
        if are_graphs_faster(job.config, job.inputs.options, placement, functions, token_count):
            return runner_config
    except RuntimeError as error:  # Such as too little memory for the timed micro-batch.
        runner_config = runner_config.add_note(f"without cuda_graphs: {summarize_error(error)}")
    return runner_config.exclude_kernels(["cuda_graphs"])


def _try_tuning_attention(model: Any, placement: Placement) -> KernelConfig:
    with suppress(Exception):  # The check runs the same kernels next, and reports their failure.
        return tune_attention(model, placement)
    return placement.kernels
