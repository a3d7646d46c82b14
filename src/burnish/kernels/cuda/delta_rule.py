"""The gated delta net on the Triton kernels of `fla-core`, which is imported on first use."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.delta_net.inputs import (
    DeltaNetConfig,
    DeltaNetWeights,
    RecurrencePlan,
    compute_gates,
)
from burnish.kernels.portable.delta_net.recurrence import get_sequence_offsets

FLA_CHUNK_SIZE = 64  # The default of both its convolution and its delta rule.


def plan_fla_recurrence(ends: np.ndarray, device: torch.device) -> RecurrencePlan:
    """Without `chunk_indices`, fla would derive them from `cu_seqlens` with a host sync."""
    offsets = get_sequence_offsets(ends).astype(np.int64)
    chunk_indices = [
        (sequence_index, chunk_index)
        for sequence_index, length in enumerate(np.diff(offsets))
        for chunk_index in range(-(-length // FLA_CHUNK_SIZE))
    ]
    return _FLARecurrence(
        cu_seqlens=copy_to_device(offsets, device),
        cu_seqlens_cpu=torch.from_numpy(offsets),
        chunk_indices=copy_to_device(np.array(chunk_indices, np.int64), device),
    )


@dataclass(frozen=True)
class _FLARecurrence:
    """The fields are fla's keyword arguments for a packed batch."""

    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    chunk_indices: Tensor  # [chunks, 2] The sequence's index, and the chunk's index in it.

    def __call__(
        self, config: DeltaNetConfig, projected: Tensor, weights: DeltaNetWeights
    ) -> Tensor:
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.modules.norm.fused_norm_gate import rms_norm_gated
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        def convolve_heads(x: Tensor, weight: Tensor, head_dim: int) -> Tensor:
            # With a view, the whole of `projected` would be saved beside the gate's copy.
            x, weight = x.flatten(1).contiguous(), weight.flatten(1).T.contiguous()
            output, _ = causal_conv1d(x[None], weight, activation="silu", **vars(self))
            return output.unflatten(2, (-1, head_dim))

        inputs, kernels = config.split_inputs(projected), config.split_channels(weights.convolution)
        beta, log_decay = compute_gates(inputs, weights)
        output, _ = chunk_gated_delta_rule(
            q=convolve_heads(inputs.q, kernels[0], config.key_dim),
            k=convolve_heads(inputs.k, kernels[1], config.key_dim),
            v=convolve_heads(inputs.v, kernels[2], config.value_dim),
            g=log_decay[None],
            beta=beta[None].to(projected.dtype),
            use_qk_l2norm_in_kernel=True,
            **vars(self),
        )
        gate = inputs.gate.reshape(output.shape)
        output = rms_norm_gated(output, gate, weights.norm, None, eps=config.norm_epsilon)
        return output.view(len(projected), -1)
