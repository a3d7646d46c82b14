"""A mixture of experts: the model's own router, the routed experts, and any shared expert."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.backend import Backend
from burnish.model.expert_weights import get_base_module, orient_experts
from burnish.model.layers.base import ActivationSettings, SharedTensors
from burnish.model.layers.experts import ALIGNMENT, Experts
from burnish.model.layers.mlp import MLPSpec
from burnish.model.placement import Placement
from burnish.model.projection import create_projection


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    router: Any  # Returns the logits, the top-k weights and the top-k experts.
    experts: nn.Module
    shared_expert: MLPSpec | None = None
    shared_expert_gate: nn.Module | None = None
    jitter_noise: float = 0.0

    def build(self, placement: Placement, backend: Backend) -> "MoE":
        return MoE(self, placement, backend)

    @property
    def has_aligned_widths(self) -> bool:
        return not any(width % ALIGNMENT for width in self._get_expert_shape()[1:])

    def _get_expert_shape(self) -> torch.Size:
        """The number of experts, the hidden size and the experts' inner width."""
        base = get_base_module(self.experts)
        return orient_experts(base, base.down_proj).shape

    def estimate_activation_bytes(self, settings: ActivationSettings) -> float:
        expert_count, hidden_size, inner_width = self._get_expert_shape()
        top_k, item_bytes = self.router.top_k, settings.item_bytes
        total_bytes: float = item_bytes * top_k * 2 * inner_width + 8 * expert_count + 32 * top_k
        if settings.is_fully_trained and item_bytes == 2:
            total_bytes += 4 * hidden_size  # The router's fp32 input.
        if self.shared_expert:
            total_bytes += self.shared_expert.estimate_activation_bytes(settings)
        if self.shared_expert_gate or not self.shared_expert:
            total_bytes += item_bytes * hidden_size
        return total_bytes

    def estimate_temporary_bytes(self, settings: ActivationSettings) -> float:
        if not settings.groups_experts:  # One expert's rows exist at a time.
            return 0
        _, hidden_size, inner_width = self._get_expert_shape()
        return settings.item_bytes * self.router.top_k * (3 * hidden_size + 4 * inner_width)


class MoE:
    def __init__(self, spec: MoESpec, placement: Placement, backend: Backend) -> None:
        self.spec, self.experts = spec, Experts(spec.experts, backend)
        self.shared_expert = spec.shared_expert and spec.shared_expert.build(placement, backend)
        self.projections = [*self.shared_expert.projections] if self.shared_expert else []
        self.shared_expert_gate = None
        if spec.shared_expert_gate:
            # The shared expert's adapters occupy the input's row padding.
            unpadded = replace(placement, row_padding=0)
            self.shared_expert_gate = create_projection([spec.shared_expert_gate], unpadded)
            self.projections.append(self.shared_expert_gate)

    def forward(self, hidden: Tensor, shared_tensors: SharedTensors) -> Tensor:
        router, noise = self.spec.router, self.spec.jitter_noise
        if noise and router.training:
            hidden = hidden * torch.empty_like(hidden).uniform_(1 - noise, 1 + noise)
        logits, routing_weights, expert_ids = router(hidden.to(router.weight.dtype))
        if shared_tensors.records_routing:
            shared_tensors.router_logits.setdefault(router, logits)
        output = self.experts(hidden, expert_ids, routing_weights)
        if not self.shared_expert:
            return output
        shared_output = self.shared_expert.forward(hidden, shared_tensors)
        if self.shared_expert_gate:
            shared_output = shared_output * self.shared_expert_gate(hidden).sigmoid()
        return output + shared_output
