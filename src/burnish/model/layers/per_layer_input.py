"""Gemma 4's last sublayer: it gates an embedding of its own into the residual, then scales that."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from burnish.kernels.portable.indexing import select_rows
from burnish.model.layers.base import ActivationSettings, MixerInputs, sum_output_features
from burnish.model.placement import Placement
from burnish.model.projection import create_projection


@dataclass(frozen=True)
class PerLayerInputSpec:
    hf_layer: Any
    key: str | None  # Of its embedding in `SharedTensors.activations`. None if it only scales.

    def estimate_activation_bytes(self, settings: ActivationSettings) -> float:
        hidden_size = self.hf_layer.hidden_size
        if not self.key:
            return 0
        width = sum_output_features([self.hf_layer.per_layer_input_gate])
        return hidden_size * (8 + settings.item_bytes) + width * (12 + 3 * settings.item_bytes)


class PerLayerInput:
    def __init__(self, spec: PerLayerInputSpec, placement: Placement) -> None:
        self.layer, self.key, self.dtype = spec.hf_layer, spec.key, placement.dtype
        self.projections = []
        if spec.key:
            modules = self.layer.per_layer_input_gate, self.layer.per_layer_projection
            self.projections = [create_projection([module], placement) for module in modules]

    def forward(self, residual: Tensor, inputs: MixerInputs) -> Tensor:
        if self.key:
            embedding = inputs.shared_tensors.activations[self.key]
            if inputs.output_indices is not None:
                embedding = select_rows(embedding, inputs.output_indices)
            gate, output = self.projections
            hidden = self.layer.act_fn(gate(residual.to(self.dtype))) * embedding.to(self.dtype)
            residual = residual + self.layer.post_per_layer_input_norm(output(hidden).float())
        return residual * self.layer.layer_scalar
