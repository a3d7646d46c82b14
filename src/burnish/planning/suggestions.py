"""Suggest settings for a run that does not fit in memory."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from burnish.planning.inputs import PlanInputs
from burnish.planning.planner import Plan, Resources, select_plan
from burnish.utils.errors import UserError


def create_memory_error(
    inputs: PlanInputs, resources: Resources, plan: Plan, create_model: Callable[[Any], Any]
) -> UserError:
    """List the changes that would fit. `create_model` builds a meta model from options."""
    options, statistics, memory_limit = inputs.options, inputs.statistics, resources.memory_limit

    def is_feasible(
        changes: dict[str, Any],
        resources: Resources = resources,
        max_length: int = statistics.max_length,
    ) -> bool:
        new_options = replace(options, **changes)
        model = create_model(new_options) if "method" in changes else inputs.model
        median_length = min(statistics.median_length, max_length)
        new_statistics = replace(statistics, max_length=max_length, median_length=median_length)
        new_inputs = replace(inputs, model=model, options=new_options, statistics=new_statistics)
        return select_plan(new_inputs, resources).peak_bytes <= resources.memory_limit

    candidates: list[dict[str, Any]] = [{"quantize": "int8"}, {"quantize": "nf4"}]
    if options.method == "full":
        quantized_lora = [{"method": "lora"} | changes for changes in candidates]
        candidates = [{"optimizer": "adamw8bit"}, {"method": "lora"}, *quantized_lora]
    hints = []
    if inputs.is_distilling and (teacher := inputs.frozen_inputs):
        for quantize in ("int8", "nf4"):
            quantized = replace(teacher, options=replace(teacher.options, quantize=quantize))
            if (
                select_plan(replace(inputs, frozen_inputs=quantized), resources).peak_bytes
                <= memory_limit
            ):
                hints.append(f"teacher_quantize: {quantize}")
                break
    if options.memory:
        hints.append(f"memory: {math.ceil(plan.peak_bytes / 1e8) / 10:g}GB")
    for changes in [*filter(is_feasible, candidates)][:2]:
        hints.append(" with ".join(f"{key}: {value}" for key, value in changes.items()))
    for power in range(statistics.max_length.bit_length() - 1, 5, -1):
        if is_feasible({}, max_length=2**power):
            hints.append(f"max_length: {2**power}")
            break
    for power in range(1, 7):
        device_count = resources.world_size * 2**power
        scaled_resources = Resources(device_count, device_count, memory_limit)
        if is_feasible({"parallel": "auto", "stages": None}, scaled_resources):
            hints.append(f"{device_count} devices of this size")
            break
    advice = f"It would fit with {'; or '.join(hints)}." if hints else "It needs a larger device."
    usage = plan.describe(memory_limit)["Memory"]
    return UserError(f"This run does not fit in memory. Its smallest plan takes {usage}. {advice}")
