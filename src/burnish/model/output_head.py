"""The working copy of a model's output layer."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels.backend import Backend, plan_weight_copies
from burnish.kernels.cuda.config import KernelConfig
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.kl_divergence import SoftTargets
from burnish.kernels.portable.linear import prepare_weight
from burnish.kernels.portable.logprobs import (
    HeadWeights,
    compute_head_logprobs,
    materializes_logits,
)
from burnish.kernels.portable.weight_copy import WeightCopy
from burnish.model.families.base import get_logit_softcap
from burnish.model.placement import Placement


class OutputHead:
    def __init__(self, model: Any, placement: Placement, backend: Backend) -> None:
        self.layer, self.softcap = model.get_output_embeddings(), get_logit_softcap(model.config)
        self.placement, self.backend = placement, backend
        self.cached = None if placement.shard_module else self._create_weights(self.layer)

    def compute_logprobs(
        self, hidden: Tensor, targets: Tensor | SoftTargets, token_weights: Tensor | None
    ) -> Tensor:
        if getattr(self.layer, "disable_adapters", False):
            weights = self._create_weights(self.layer.original_module)
        else:
            weights = self.cached or self._create_weights(self.layer)
        return compute_head_logprobs(hidden, weights, targets, token_weights)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Up to an offset that a row's logits share."""
        assert self.cached
        logits = self.cached.working_copy.forward(hidden)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def refresh_weights(self) -> None:
        if self.cached and self.cached.parameter.requires_grad:
            self.cached = self._create_weights(self.layer, self.cached.working_copy.weight)

    @torch.no_grad()
    def _create_weights(self, layer: Any, destination: Tensor | None = None) -> HeadWeights:
        placement, softcap, kernels = self.placement, self.softcap, self.backend.kernels
        parameter, trained_rows = layer.weight, None
        weight, is_fully_trained = parameter.detach(), parameter.requires_grad
        if hasattr(layer, "token_adapter"):  # With adapters, only the rows of new tokens train.
            parameter = layer.token_adapter.trainable_tokens_delta["default"]
            token_ids = torch.tensor(layer.token_adapter.token_indices["default"])
            trained_rows, is_fully_trained = copy_to_device(token_ids, placement.device), False
        # Softmax ignores an offset that all logits share, but 16 bits lose precision to it:
        # GPT-2's logits are near -100, and Pythia's near 800, where bf16 has a spacing of 4.
        offset = None if softcap or placement.dtype == torch.float32 else weight.mean(0)
        if destination is None:
            destination = torch.empty_like(weight, dtype=placement.dtype)
        copy = WeightCopy(weight, destination, is_fully_trained, offset=offset)
        plan_weight_copies([copy], kernels if is_fully_trained else KernelConfig())()
        is_constant = layer is self.layer and not (
            parameter.requires_grad or placement.shard_module
        )
        packs_weight = (
            placement.packs_weights
            and is_constant
            and materializes_logits(placement.dtype, placement.device, softcap)
        )
        return HeadWeights(
            prepare_weight(destination, packs_weight),
            parameter,
            trained_rows,
            softcap,
            self.backend.functions.compute_cross_entropy,
            accumulates_in_matmul="gradient_accumulation" in kernels,
        )
