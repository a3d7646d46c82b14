"""A decoder layer: the norms and residual connections around a token mixer and a feed-forward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.kernels.backend import Backend
from burnish.kernels.portable.dropout import apply_dropout
from burnish.kernels.portable.fused import add_residual
from burnish.kernels.portable.indexing import select_rows
from burnish.model.layers.attention import AttentionSpec
from burnish.model.layers.base import (
    ActivationSettings,
    FeedForwardSpec,
    MixerInputs,
    TokenMixer,
    TokenMixerSpec,
)
from burnish.model.layers.per_layer_input import PerLayerInput, PerLayerInputSpec
from burnish.model.placement import Placement


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    hf_layer: nn.Module
    mixer_norm: nn.Module
    mixer: TokenMixerSpec
    mixer_output_norm: nn.Module | None = None
    feed_forward_norm: nn.Module
    feed_forward: FeedForwardSpec
    feed_forward_output_norm: nn.Module | None = None
    residual_dropout: float = 0.0
    is_parallel: bool = False  # The feed-forward reads the residual from before the mixer.
    per_layer_input: PerLayerInputSpec | None = None

    @property
    def attention(self) -> AttentionSpec | None:
        return self.mixer if isinstance(self.mixer, AttentionSpec) else None

    def get_shared_activation_names(self) -> tuple[set[str], set[str]]:
        """The entries of `SharedTensors.activations` that it reads, and those that it writes."""
        read_keys: set[str] = set()
        written_keys: set[str] = set()
        if self.per_layer_input and self.per_layer_input.key:
            read_keys.add(self.per_layer_input.key)
        if (attention := self.attention) and attention.shared_kv_key:
            is_producer = attention.heads.kv_head_count
            (written_keys if is_producer else read_keys).add(attention.shared_kv_key)
        return read_keys, written_keys

    def estimate_activation_bytes(self, hidden_size: int, settings: ActivationSettings) -> float:
        """What the layer saves for its backward pass, for each token."""
        bytes_per_channel = settings.item_bytes  # The first norm's output.
        if settings.has_adapter_dropout:  # Each projection's mask and input.
            bytes_per_channel += 8 * settings.item_bytes
        if settings.uses_triton:  # The other norms' outputs.
            bytes_per_channel += (3 if self.mixer_output_norm else 1) * settings.item_bytes
        else:  # The norms' fp32 inputs; if they are trained and not fused, their outputs too.
            norms = self.mixer_norm, self.mixer_output_norm
            norm_count = 2 * sum(hasattr(norm, "weight") for norm in norms)
            saves_outputs = settings.is_fully_trained and not settings.is_compiled
            bytes_per_channel += norm_count * (8 if saves_outputs else 4)
        parts = self.mixer, self.feed_forward, self.per_layer_input
        part_bytes = sum(part.estimate_activation_bytes(settings) for part in parts if part)
        return hidden_size * bytes_per_channel + part_bytes


class DecoderLayer:
    """It replaces the `forward` of `spec.hf_layer`, whose hooks gather sharded parameters."""

    def __init__(self, spec: LayerSpec, placement: Placement, backend: Backend) -> None:
        self.spec, self.functions = spec, backend.functions
        placement.materialize_module(spec.hf_layer)
        self.mixer: TokenMixer = spec.mixer.build(placement, backend)
        self.feed_forward = spec.feed_forward.build(placement, backend)
        self.projections = self.mixer.projections + self.feed_forward.projections
        self.per_layer_input = None
        if spec.per_layer_input:
            self.per_layer_input = PerLayerInput(spec.per_layer_input, placement)
            self.projections += self.per_layer_input.projections
        for projection in self.projections:
            projection.release_original_weights()
        # What the next layer must apply to this one's output. It cannot read a sharded norm.
        self.last_output_norm = spec.feed_forward_output_norm
        if spec.per_layer_input or placement.shard_module:
            self.last_output_norm = None
        spec.hf_layer.forward = self._run

    def _run(self, is_checkpointed: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
        if is_checkpointed:
            return checkpoint(self.forward, *arguments, use_reentrant=False)
        return self.forward(*arguments)

    def forward(
        self,
        residual: Tensor,
        sublayer_output: Tensor,
        output_norm: nn.Module | None,
        inputs: MixerInputs,
        is_training: bool,
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns the fp32 residual and the last sublayer's output, not yet added.

        The next norm's kernel applies `output_norm` to that output, and adds it.
        """
        spec, add_and_normalize = self.spec, self.functions.add_and_normalize
        residual, hidden = add_and_normalize(
            residual, sublayer_output, output_norm, spec.mixer_norm
        )
        hidden = self.mixer.forward(hidden, inputs)
        hidden = apply_dropout(hidden, spec.residual_dropout, is_training)
        if inputs.output_indices is not None:
            residual = select_rows(residual, inputs.output_indices)
        if spec.is_parallel:
            residual, hidden = residual + hidden, spec.feed_forward_norm(residual).to(hidden.dtype)
        else:
            residual, hidden = add_and_normalize(
                residual, hidden, spec.mixer_output_norm, spec.feed_forward_norm
            )
        hidden = self.feed_forward.forward(hidden, inputs.shared_tensors)
        hidden = apply_dropout(hidden, spec.residual_dropout, is_training)
        if self.last_output_norm is spec.feed_forward_output_norm and not self.per_layer_input:
            return residual, hidden
        residual = add_residual(residual, hidden, spec.feed_forward_output_norm)
        if self.per_layer_input:
            residual = self.per_layer_input.forward(residual, inputs)
        return residual, torch.zeros_like(hidden)
