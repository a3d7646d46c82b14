"""Decide how a model is run: on the fast path, compiled or not, or by Hugging Face's code."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from burnish.kernels.cuda.config import FUSED_KERNELS, KernelConfig
from burnish.kernels.device import supports_int8_matmul
from burnish.kernels.portable.fused import FusedFunctions, get_compiled_functions
from burnish.kernels.profiles import get_device_profile
from burnish.model.families import create_model_spec
from burnish.model.families.base import UnsupportedModelError
from burnish.model.fast_runner import FastRunner
from burnish.model.hf_runner import HFRunner
from burnish.model.kernel_selection import get_candidate_kernels
from burnish.model.parity_check import find_mismatch
from burnish.model.placement import Placement
from burnish.model.runner import ModelRunner
from burnish.recipe import ModelOptions
from burnish.utils.errors import summarize_error


@dataclass(frozen=True)
class RunnerConfig:
    is_fast: bool
    is_compiled: bool = False
    note: str = ""  # Why a faster configuration is not used.
    uses_int8_matmul: bool = False
    kernels: KernelConfig = field(default_factory=KernelConfig)

    def __str__(self) -> str:
        text = "fast path" if self.is_fast else "Hugging Face forward pass"
        if self.is_compiled:
            text += ", compiled"
        if self.uses_int8_matmul:
            text += ", int8 matmuls"
        if self.kernels.names:
            text += f"; kernels: {', '.join(sorted(self.kernels.names))}"
        return f"{text} ({self.note})" if self.note else text

    def exclude_kernels(self, names: Collection[str]) -> "RunnerConfig":
        return replace(self, kernels=self.kernels.exclude(names))

    def add_note(self, note: str) -> "RunnerConfig":
        return replace(self, note="; ".join(filter(None, [self.note, note])))

    def get_check_functions(self) -> FusedFunctions:
        """For a reduced model, whose small vocabulary would recompile the cross-entropy."""
        if not self.is_compiled:
            return FusedFunctions()
        cross_entropy = FusedFunctions.compute_cross_entropy
        return replace(get_compiled_functions(), compute_cross_entropy=cross_entropy)

    def build_runner(self, model: Any, placement: Placement) -> ModelRunner:
        if not self.is_fast:
            runner = HFRunner(model, replace(placement, row_padding=0))
            runner.require_causal()
            return runner
        placement = replace(placement, uses_int8_matmul=self.uses_int8_matmul, kernels=self.kernels)
        functions = get_compiled_functions() if self.is_compiled else FusedFunctions()
        return FastRunner(model, placement, functions)


def propose_runner_config(
    model: Any, options: ModelOptions, token_count: float, dtype: torch.dtype, device: torch.device
) -> RunnerConfig:
    """The first choice for the meta `model`, in a process that computes about `token_count`."""
    config = model.config
    if options.trust_remote_code and getattr(config, "auto_map", None):
        return RunnerConfig(False, note=f"no fast path for {config.model_type} models")
    try:
        spec = create_model_spec(model)
    except UnsupportedModelError as error:
        return RunnerConfig(False, note=str(error))
    is_int8_lora = (options.quantize, options.method) == ("int8", "lora")
    can_use_int8 = is_int8_lora and options.precision != "fp32" and supports_int8_matmul(device)
    work = token_count * len(spec.layers) * config.get_text_config().hidden_size
    if options.method is None:  # There is no backward pass to speed up.
        work /= 2
    if can_use_int8:  # Compiling also enables its faster matmuls.
        work *= 4
    is_compiled = options.compile
    if is_compiled is None:
        is_compiled = work > get_device_profile(device).min_compile_work
    kernels = get_candidate_kernels(model, options, dtype, device)
    is_compiled = is_compiled and not kernels.names >= FUSED_KERNELS
    return RunnerConfig(
        True, is_compiled, uses_int8_matmul=is_compiled and can_use_int8, kernels=kernels
    )


def verify_runner_config(
    runner_config: RunnerConfig, config: Any, options: ModelOptions, placement: Placement
) -> RunnerConfig:
    """`runner_config`, or else the next best one that matches the Hugging Face model here."""
    if not runner_config.is_fast:
        return runner_config

    def find_problem(kernels: KernelConfig) -> str | None:
        try:
            functions = runner_config.get_check_functions()
            return find_mismatch(config, options, replace(placement, kernels=kernels), functions)
        except Exception as error:  # No compiler, or an unforeseen variant of the family.
            return summarize_error(error)

    kernels = runner_config.kernels
    if not (problem := find_problem(kernels)):
        return runner_config
    portable_problem = find_problem(KernelConfig()) if kernels.names else problem
    if not portable_problem:
        kernels, note = _exclude_failing_kernels(kernels, find_problem)
        return replace(runner_config, kernels=kernels).add_note(note)
    if runner_config.is_compiled:
        uncompiled = RunnerConfig(True, note=f"not compiled: {portable_problem}", kernels=kernels)
        return verify_runner_config(uncompiled, config, options, placement)
    return RunnerConfig(False, note=f"the fast path failed its check: {portable_problem}")


def _exclude_failing_kernels(
    kernels: KernelConfig, find_problem: Callable[[KernelConfig], str | None]
) -> tuple[KernelConfig, str]:
    """Enables one kernel after another, and keeps each one with which the check still passes."""
    passing, failures = replace(kernels, names=frozenset()), defaultdict(list)
    for name in sorted(kernels.names, key=lambda name: (name == "cuda_graphs", name)):
        candidate = replace(passing, names=passing.names | {name}).exclude(())
        if name not in candidate:  # It depends on a kernel that has failed.
            continue
        if problem := find_problem(candidate):
            failures[problem].append(name)
        else:
            passing = candidate
    notes = [f"without {', '.join(names)}: {problem}" for problem, names in failures.items()]
    return passing, "; ".join(notes)
