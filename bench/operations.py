"""Count the operations that one GPU step dispatches for Qwen3-0.6B. Needs no GPU.

The step runs on the `meta` device, where Triton launches are counted and skipped. Views and
allocations launch no kernel, and are excluded.
"""

import math
from collections import Counter
from unittest import mock

import numpy as np
import torch
import triton
from harness import print_table
from machine import MODEL_CONFIGS
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.data.sample import TokenSequence, create_samples
from burnish.kernels.cuda.config import TRITON_KERNELS, KernelConfig
from burnish.model.kernel_selection import get_row_padding
from burnish.model.load import load_meta_model
from burnish.model.placement import Placement
from burnish.model.runner_config import RunnerConfig
from burnish.objectives.sft import SFTObjective
from burnish.parallel.step_loss import StepLoss
from burnish.parallel.strategy import ParallelStrategy
from burnish.planning.inputs import DataStatistics, PlanInputs
from burnish.planning.planner import Resources, select_plan
from burnish.recipe import ModelOptions, load_recipe
from burnish.training.optimizer import Optimizer
from burnish.utils.distributed import DistributedContext

META_DEVICE = torch.device("meta")
KERNELS = KernelConfig(TRITON_KERNELS | {"gradient_accumulation"})
SEQUENCE_COUNT, SEQUENCE_LENGTH = 16, 212


class OperationCounter(TorchDispatchMode):
    def __init__(self, gradients):
        super().__init__()
        self.counts, self.gradient_storage = Counter(), gradients.untyped_storage()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name == "add_" and args[0].untyped_storage() is self.gradient_storage:
            self.counts["gradient addition"] += 1
        elif not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
        return operation(*args, **kwargs or {})


def count_operations(strategy, function):
    counter = OperationCounter(strategy.runner.buffers.gradients)

    def count_launch(*_, **__):
        counter.counts["Triton launch"] += 1

    with counter, mock.patch.object(triton.JITFunction, "run", count_launch):
        function()
    return counter.counts


def measure_method(method):
    recipe = load_recipe(None, model="m", data="d", method=method)
    options = ModelOptions.from_recipe(recipe)
    model = load_meta_model(options, MODEL_CONFIGS["qwen3-0.6b"](), None)
    runner_config = RunnerConfig(is_fast=True, kernels=KERNELS)
    statistics = DataStatistics(SEQUENCE_LENGTH, SEQUENCE_LENGTH, SEQUENCE_COUNT * SEQUENCE_LENGTH)
    plan_inputs = PlanInputs(
        model, options, statistics, runner_config, torch.bfloat16, torch.device("cuda"), 0
    )
    plan = select_plan(plan_inputs, Resources(1, 1, math.inf))
    row_padding = get_row_padding(options, KERNELS)
    placement = Placement(torch.bfloat16, META_DEVICE, row_padding=row_padding)
    with mock.patch.object(triton.JITFunction, "run"):
        runner = runner_config.build_runner(model, placement)
        strategy = ParallelStrategy(runner, plan, DistributedContext())
    optimizer = Optimizer(strategy, recipe)
    scalar = torch.ones((), device=META_DEVICE)  # Used as both the loss and the gradient scale.
    batch_ids = np.random.default_rng(0).integers(1000, size=(SEQUENCE_COUNT, SEQUENCE_LENGTH))
    loss_mask = np.arange(SEQUENCE_LENGTH) > 70
    samples = create_samples(TokenSequence(token_ids, loss_mask) for token_ids in batch_ids)
    step_loss = StepLoss(SFTObjective(), scalar)
    with mock.patch("torch.optim.adam._device_dtype_check_for_fused"):  # It rejects `meta`.
        optimizer.apply_update(1e-4, scalar, 1.0)  # Creates the optimizer state.
    backward = count_operations(strategy, lambda: strategy.accumulate_gradients(samples, step_loss))
    update = count_operations(strategy, lambda: optimizer.apply_update(1e-4, scalar, 1.0))
    refresh = count_operations(strategy, runner.refresh_weights)
    counts = backward.total(), backward["gradient addition"], update.total(), refresh.total()
    return [method, *(f"{count:,}" for count in counts)]


if __name__ == "__main__":
    header = ["method", "forward and backward", "of which gradient additions"]
    rows = [measure_method(method) for method in ("lora", "full")]
    print_table([*header, "clipping and update", "refresh"], rows)
