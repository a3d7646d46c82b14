"""The kernels of one run: those that its `KernelConfig` names, and portable ones for the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from burnish.data.packing import PackedBatch
from burnish.kernels.cuda.config import (
    MAX_HEAD_DIM,
    KernelConfig,
    get_shared_memory_bytes,
    get_tile_candidates,
)
from burnish.kernels.cuda.delta_rule import plan_fla_recurrence
from burnish.kernels.cuda.flash_attention import FlashAttention
from burnish.kernels.cuda.grouped_matmul import GroupedMatmulExperts
from burnish.kernels.cuda.tree_mask import TreeMask
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.attention import (
    AttentionConfig,
    AttentionFunction,
    find_sequence_offsets,
    plan_tiled_attention,
)
from burnish.kernels.portable.attention_sinks import (
    SINK_CHANNEL_COUNT,
    attend_with_sink,
    prepend_sink_token,
)
from burnish.kernels.portable.delta_net.inputs import RecurrencePlan
from burnish.kernels.portable.delta_net.recurrence import plan_recurrence
from burnish.kernels.portable.expert_groups import ExpertGroup, group_by_single_expert
from burnish.kernels.portable.fused import FusedFunctions
from burnish.kernels.portable.weight_copy import WeightCopy, copy_weights
from burnish.kernels.profiles import DeviceProfile, get_device_profile


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: KernelConfig
    functions: FusedFunctions  # Normalization, RoPE, the activation and the cross-entropy.
    row_padding: int

    @property
    def profile(self) -> DeviceProfile:
        return get_device_profile(self.device)

    def plan_attention(
        self, batch: PackedBatch, config: AttentionConfig, head_dim: int, prefix_length: int = 0
    ) -> AttentionFunction:
        """The first `prefix_length` tokens of `batch` have keys and values, but no queries."""
        if config.has_sink:
            attend = self.plan_attention(
                prepend_sink_token(batch),
                replace(config, has_sink=False),
                head_dim + SINK_CHANNEL_COUNT,
                prefix_length + 1,
            )
            return partial(attend_with_sink, attend)
        fits_kernels = head_dim <= MAX_HEAD_DIM
        if "flash_attention" in self.kernels and fits_kernels and not prefix_length:
            offsets = find_sequence_offsets(batch.ends)
            if offsets is not None:
                device_offsets = copy_to_device(offsets.astype(np.int32), self.device)
                return FlashAttention(device_offsets, int(np.diff(offsets).max()), config)
        if "tree_attention" in self.kernels and fits_kernels:
            ends, positions = (
                copy_to_device(array, self.device) for array in (batch.ends, batch.positions)
            )
            return self.plan_tree_attention(ends, positions, config, head_dim, prefix_length)
        return plan_tiled_attention(
            batch.positions, batch.ends, config, self.dtype, self.device, prefix_length
        )

    def group_by_expert(self, expert_ids: Tensor, expert_count: int) -> Sequence[ExpertGroup]:
        if "grouped_matmul" in self.kernels:
            return [GroupedMatmulExperts(expert_ids, expert_count)]
        return group_by_single_expert(expert_ids, expert_count)

    def plan_tree_attention(
        self,
        ends: Tensor,
        positions: Tensor,
        config: AttentionConfig,
        head_dim: int,
        prefix_length: int = 0,
    ) -> AttentionFunction:
        """It reads nothing on the host, so a CUDA graph can capture it."""
        from burnish.kernels.cuda.tree_attention import TreeAttention

        shared_memory_bytes = get_shared_memory_bytes(self.device)
        tiles = self.kernels.tiles or get_tile_candidates(head_dim, shared_memory_bytes)[0]
        mask = TreeMask(ends, positions, config.window, prefix_length)
        return TreeAttention(mask, config.softcap, tiles, self.row_padding)

    def plan_recurrence(self, batch: PackedBatch) -> RecurrencePlan:
        """`batch` must have no shared prefix."""
        if "delta_rule" in self.kernels:
            return plan_fla_recurrence(batch.ends, self.device)
        return plan_recurrence(batch.ends, self.device)


def select_backend(
    device: torch.device,
    dtype: torch.dtype,
    kernels: KernelConfig,
    functions: FusedFunctions,
    row_padding: int = 0,
) -> Backend:
    """`functions` are the portable ones, compiled or not. Triton is imported only if it is used."""
    if "rms_norm" in kernels:
        from burnish.kernels.cuda.rms_norm import add_and_normalize

        normalize = partial(add_and_normalize, row_padding=row_padding)
        functions = replace(functions, add_and_normalize=normalize)
    if "rotary" in kernels:
        from burnish.kernels.cuda.rotary import split_heads

        functions = replace(functions, split_heads=partial(split_heads, row_padding=row_padding))
    if "activation" in kernels:
        from burnish.kernels.cuda.activation import apply_gated_activation

        activate = partial(apply_gated_activation, row_padding=row_padding)
        functions = replace(functions, apply_activation=activate)
    if "cross_entropy" in kernels:
        from burnish.kernels.cuda.cross_entropy import compute_cross_entropy

        functions = replace(functions, compute_cross_entropy=compute_cross_entropy)
    return Backend(device, dtype, kernels, functions, row_padding)


def plan_weight_copies(copies: Sequence[WeightCopy], kernels: KernelConfig) -> Callable[[], None]:
    """A function that performs `copies` each time it is called."""
    if copies and "weight_copy" in kernels:
        from burnish.kernels.cuda.weight_copy import FusedWeightCopies

        return FusedWeightCopies(copies)
    return partial(copy_weights, copies)
