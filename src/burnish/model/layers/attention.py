"""Self-attention on a packed batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.backend import Backend
from burnish.kernels.portable.attention import AttentionConfig
from burnish.kernels.portable.attention_sinks import SINK_CHANNEL_COUNT, append_sink_channels
from burnish.kernels.portable.fused import HeadConfig
from burnish.kernels.portable.indexing import select_rows
from burnish.model.layers.base import ActivationSettings, MixerInputs, sum_output_features
from burnish.model.placement import Placement
from burnish.model.projection import create_projection


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    qkv: list[nn.Module]
    output: nn.Module
    heads: HeadConfig  # Without key and value heads if it takes another layer's.
    config: AttentionConfig
    q_norm: nn.Module | None = None
    k_norm: nn.Module | None = None
    v_norm: nn.Module | None = None
    rotary_key: str | None = None  # In `ModelSpec.rotary_embeddings`.
    inert_bias_mask: Tensor | None = None  # The entries of the qkv bias that have no effect.
    has_output_gate: bool = False  # Each head's query is followed by its gate.
    uses_keys_as_values: bool = False  # Before their norm and RoPE.
    shared_kv_key: str | None = None  # In `SharedTensors.activations`, to write or to read.
    sink_owner: Any = None  # The module whose `sinks` has a softmax logit for each head.

    supports_shared_prefix = True

    def build(self, placement: Placement, backend: Backend) -> "Attention":
        return Attention(self, placement, backend)

    def estimate_activation_bytes(self, settings: ActivationSettings) -> float:
        heads = self.heads
        query_width = heads.query_head_count * heads.head_dim
        entry_count: float = sum_output_features([*self.qkv, self.output])
        if settings.uses_triton:
            entry_count += query_width  # The kernel's output.
        if self.q_norm:  # The norms' inputs stay, beside q, k and v; in fp32 unless they are fused.
            is_fused = settings.uses_triton or settings.is_compiled
            width = query_width + heads.kv_head_count * heads.head_dim * (2 if self.v_norm else 1)
            entry_count += width if is_fused else width * 4 / settings.item_bytes
        if self.has_output_gate:
            entry_count += 2 * query_width
        if self.config.has_sink:
            entry_count += SINK_CHANNEL_COUNT * (heads.query_head_count + 2 * heads.kv_head_count)
        weight_count = heads.query_head_count * settings.saved_attention_width
        entry_count += 2 * weight_count if self.config.dropout else weight_count
        return settings.item_bytes * entry_count


class Attention:
    def __init__(self, spec: AttentionSpec, placement: Placement, backend: Backend) -> None:
        self.spec, self.functions = spec, backend.functions
        self.qkv = create_projection(spec.qkv, placement, spec.inert_bias_mask)
        self.output = create_projection([spec.output], placement)
        self.projections = [self.qkv, self.output]

    def forward(self, hidden: Tensor, inputs: MixerInputs) -> Tensor:
        spec, head_dim = self.spec, self.spec.heads.head_dim
        qkv, gate = self._project(hidden)
        q, k, v = self.functions.split_heads(
            qkv, spec.heads, spec.q_norm, spec.k_norm, inputs.rotation
        )
        del qkv
        if spec.v_norm:
            v = spec.v_norm(v)
        if key := spec.shared_kv_key:
            activations = inputs.shared_tensors.activations
            if spec.heads.kv_head_count:
                activations.setdefault(key, torch.cat([k, v], 1).flatten(1))
            else:
                k, v = activations[key].to(q.dtype).unflatten(1, (-1, head_dim)).chunk(2, 1)
        if spec.sink_owner:
            q = append_sink_channels(q, spec.sink_owner.sinks)
        assert inputs.attend
        attended = inputs.attend(q, k, v)
        del q, k, v  # Tiled attention saves its own copies.
        if gate is not None:
            attended = attended * gate.sigmoid()
        if inputs.output_indices is not None:
            attended = select_rows(attended, inputs.output_indices)
        return self.output(attended.flatten(1))

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """The queries, keys and values side by side, and the output gate [tokens, heads, dim]."""
        qkv, heads = self.qkv(hidden), self.spec.heads
        query_width = heads.query_head_count * heads.head_dim
        if self.spec.uses_keys_as_values:
            return torch.cat([qkv, qkv[:, query_width:]], 1), None
        if not self.spec.has_output_gate:
            return qkv, None
        gated_queries, kv = qkv.split([2 * query_width, qkv.shape[1] - 2 * query_width], 1)
        q, gate = gated_queries.unflatten(1, (-1, 2, heads.head_dim)).unbind(2)
        return torch.cat([q.flatten(1), kv], 1), gate.contiguous()
