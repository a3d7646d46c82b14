"""The start-up check: the fast path must match the Hugging Face model on the user's own device.

It runs on a few layers of the model's real shape, with random weights. So it needs no download,
its kernels are the ones that training will use, and it is more sensitive than new adapters,
whose zeros hide half of the gradients.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.packing import pad_sequences
from burnish.data.sample import Sample, TokenSequence, create_samples, get_sequences
from burnish.kernels.portable.fused import FusedFunctions
from burnish.model.fast_runner import FastRunner
from burnish.model.placement import Placement
from burnish.model.reduced_model import (
    GPU_WINDOW,
    VOCABULARY_SIZE,
    create_reduced_model,
    remove_skipped_layers,
)
from burnish.recipe import ModelOptions

_Result = tuple[float, dict[str, Tensor]]  # The loss, and the gradients by parameter name.


def _create_batches(config: Any, placement: Placement) -> list[list[Sample]]:
    generator = np.random.default_rng(0)

    def create_sequence(length: int, prefix: np.ndarray | None = None) -> TokenSequence:
        token_ids = generator.integers(VOCABULARY_SIZE, size=length)
        token_ids = token_ids if prefix is None else np.r_[prefix, token_ids]
        token_ids = token_ids[: getattr(config, "max_position_embeddings", None)]
        return TokenSequence(token_ids, np.arange(len(token_ids)) >= len(token_ids) // 3)

    if not _uses_gpu_attention(placement):
        longest = create_sequence(44)
        branch = create_sequence(9, longest.token_ids[:35])
        return [create_samples([longest, branch, create_sequence(14)])]
    longest = create_sequence(400)
    overlapping = [
        create_sequence(length, longest.token_ids[:shared_length])
        for shared_length, length in ((270, 70), (30, 9))
    ]
    # Without a shared prefix, a batch may go to another attention kernel.
    return [create_samples([longest, create_sequence(14)]), create_samples([longest, *overlapping])]


def _uses_gpu_attention(placement: Placement) -> bool:
    return "tree_attention" in placement.kernels or "flash_attention" in placement.kernels


def find_mismatch(
    config: Any, options: ModelOptions, placement: Placement, functions: FusedFunctions
) -> str | None:
    """What differs between the fast path and the Hugging Face model, if anything."""
    torch.manual_seed(0)
    window = GPU_WINDOW if _uses_gpu_attention(placement) else 8
    model = create_reduced_model(config, options, placement.device, window)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def run_step(compute_loss: Callable[[list[Sample]], Tensor], batch: list[Sample]) -> _Result:
        with torch.set_grad_enabled(options.method is not None):
            if (loss := compute_loss(batch)).requires_grad:
                loss.backward()
        gradients = {name: parameter.grad.clone() for name, parameter in parameters.items()}
        model.zero_grad(set_to_none=False)
        return loss.item(), gradients

    def compute_hf_loss(batch: list[Sample]) -> Tensor:
        arrays = pad_sequences(get_sequences(batch))
        input_ids, mask, labels = (torch.as_tensor(x, device=placement.device) for x in arrays)
        return model(input_ids, attention_mask=mask, labels=labels, use_cache=False).loss

    def compute_fast_loss(batch: list[Sample]) -> Tensor:
        weight = 1 / sum(sample.trained_token_count for sample in batch)
        token_weights = torch.full((), weight, device=placement.device)
        return -runner.compute_logprobs(batch, token_weights).logprobs.sum()

    batches = _create_batches(model.config, placement)
    router_inputs = _RouterInputs(model)
    expected_results = [run_step(compute_hf_loss, batch) for batch in batches]
    router_inputs.is_recording = False
    remove_skipped_layers(model)
    # The working copies start out wrong, so that the check covers their refresh too.
    _negate_parameters(parameters.values())
    runner = FastRunner(model, replace(placement, quantize="none"), functions)
    _negate_parameters(parameters.values())
    runner.refresh_weights()
    for uses_graphs in (False, True) if "cuda_graphs" in placement.kernels else (False,):
        if uses_graphs:
            runner.stack.enable_graphs(max(map(runner.count_tokens, batches)))
        for batch, expected in zip(batches, expected_results, strict=True):
            # Starting from the expected gradients shows whether a kernel adds or overwrites.
            for name, parameter in parameters.items():
                parameter.grad += expected[1][name]
            loss, gradients = run_step(compute_fast_loss, batch)
            for name, gradient in gradients.items():
                gradient -= expected[1][name]
            if problem := _compare_results((loss, gradients), expected, placement.dtype):
                return problem
    return None


class _RouterInputs:
    """Gives each router the inputs that it had in the Hugging Face pass.

    Rounding would otherwise send some tokens to other experts. The two passes order their tokens
    differently, so each token gets the nearest recorded input.
    """

    def __init__(self, model: Any) -> None:
        self.is_recording = True
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_pre_hook(partial(self._replace_input, []))

    def _replace_input(self, recorded: list[Tensor], _: Any, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        if self.is_recording:
            recorded.append(x.detach().flatten(0, -2))
            return x
        candidates = torch.cat(recorded)
        return candidates[torch.cdist(x.detach(), candidates).argmin(1)] + (x - x.detach())


def _negate_parameters(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.detach().neg_()


def _compare_results(actual: _Result, expected: _Result, dtype: torch.dtype) -> str | None:
    (actual_loss, actual_gradients), (loss, gradients) = actual, expected
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    if not abs(actual_loss - loss) <= tolerance / 10 * loss:
        return "its loss differs"
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor = 0.01 * max((gradient.norm() for gradient in gradients.values()), default=0)
    for name, gradient in gradients.items():
        error = (actual_gradients[name] - gradient).norm()
        if not error <= tolerance * (gradient.norm() + floor):
            return f"the gradient of {name} differs"
    return None
