"""The dense feed-forward network, gated or not."""

from dataclasses import dataclass

from torch import Tensor, nn

from burnish.kernels.backend import Backend
from burnish.model.layers.base import ActivationSettings, SharedTensors, sum_output_features
from burnish.model.placement import Placement
from burnish.model.projection import create_projection


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    up: list[nn.Module]  # If `is_gated`, the first half of their output is the gate.
    activation: nn.Module
    down: nn.Module
    is_gated: bool = False

    def build(self, placement: Placement, backend: Backend) -> "MLP":
        return MLP(self, placement, backend)

    def estimate_activation_bytes(self, settings: ActivationSettings) -> float:
        inner_width = sum_output_features(self.up) // (2 if self.is_gated else 1)
        entry_count = sum_output_features([*self.up, self.down]) + inner_width
        if self.is_gated and not (settings.uses_triton or settings.is_compiled):
            entry_count += inner_width  # The activated gate.
        return settings.item_bytes * entry_count

    def estimate_temporary_bytes(self, settings: ActivationSettings) -> float:
        return 0


class MLP:
    def __init__(self, spec: MLPSpec, placement: Placement, backend: Backend) -> None:
        self.spec, self.functions = spec, backend.functions
        self.up = create_projection(spec.up, placement)
        self.down = create_projection([spec.down], placement)
        self.projections = [self.up, self.down]

    def forward(self, hidden: Tensor, shared_tensors: SharedTensors) -> Tensor:
        activation, is_gated = self.spec.activation, self.spec.is_gated
        return self.down(self.functions.apply_activation(self.up(hidden), activation, is_gated))


def get_fused_activation(activation: nn.Module) -> nn.Module:
    """GPT-2's `NewGELUActivation` is torch's GELU, written as eight operations."""
    return nn.GELU("tanh") if type(activation).__name__ == "NewGELUActivation" else activation
