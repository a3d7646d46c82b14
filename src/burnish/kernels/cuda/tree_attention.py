"""Launches the Triton attention kernels, as an autograd function."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from burnish.kernels.cuda import tree_attention_kernels as kernels
from burnish.kernels.cuda.config import AttentionTiles, Tile
from burnish.kernels.cuda.tree_mask import TreeMask
from burnish.kernels.portable.row_padding import allocate_rows
from burnish.utils.errors import UserError


@dataclass(frozen=True)
class TreeAttention:
    """Scaled q [tokens, heads, dim], and k and v [tokens, kv heads, dim], to q's shape."""

    mask: TreeMask
    softcap: float | None
    tiles: AttentionTiles
    row_padding: int = 0  # Of the output.
    compile_only: bool = False

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, /) -> Tensor:
        if prefix_length := self.mask.prefix_length:  # The kernels skip these rows' blocks.
            q = functional.pad(q, (0, 0, 0, 0, prefix_length, 0))
        out = _TreeAttentionFunction.apply(self, q, k, v).unflatten(1, q.shape[1:])
        return out[prefix_length:] if prefix_length else out

    def run_forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output [tokens, heads * dim], and the base-2 log-sum-exp [heads, tokens]."""
        length, head_count, head_dim = q.shape
        out = allocate_rows(length, head_count * head_dim, self.row_padding, q.dtype, q.device)
        lse = q.new_empty((head_count, length), dtype=torch.float32)
        self._launch(kernels.forward_kernel, self.tiles.forward, q, k, v, out, lse)
        return out, lse

    def run_query_backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of `q`, and each query's dot product of `out` and `grad` [heads, tokens]."""
        grad_q, delta = torch.empty_like(q), torch.empty_like(lse)
        tensors = q, k, v, out, lse, grad, grad_q, delta
        self._launch(kernels.query_backward_kernel, self.tiles.query_backward, *tensors)
        return grad_q, delta

    def run_key_backward(
        self, q: Tensor, k: Tensor, v: Tensor, lse: Tensor, delta: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        grad_k, grad_v = torch.empty_like(k), torch.empty_like(v)
        tensors = q, k, v, lse, delta, grad, grad_k, grad_v
        self._launch(kernels.key_backward_kernel, self.tiles.key_backward, *tensors)
        return grad_k, grad_v

    def _launch(self, kernel: Any, tile: Tile, *tensors: Tensor) -> None:
        (length, head_count, head_dim), kv_head_count = tensors[0].shape, tensors[1].shape[1]
        out_stride = head_count * head_dim + self.row_padding
        if length * out_stride >= 2**31:  # The kernels' offsets are int32.
            raise UserError(
                f"An example of {length:,} tokens is too long for the attention kernel. Set "
                f"max_length below {2**31 // out_stride:,}, or set "
                "BURNISH_DISABLE_KERNELS=tree_attention."
            )
        by_key = kernel is kernels.key_backward_kernel
        block_lists, block_counts = self.mask.get_block_lists(tile, by_key)
        kernel.run(
            *tensors,
            self.mask.ends,
            self.mask.positions,
            block_lists,
            block_counts,
            length,
            block_lists.shape[1],
            self.mask.window,
            HEADS=head_count,
            KV_HEADS=kv_head_count,
            DIM=head_dim,
            BLOCK_DIM=max(16, triton.next_power_of_2(head_dim)),
            OUT_STRIDE=out_stride,
            HAS_WINDOW=self.mask.window > 0,
            SOFTCAP=float(self.softcap or 0),
            QUERIES=tile.query_count,
            KEYS=tile.key_count,
            num_warps=tile.warp_count,
            num_stages=tile.stage_count,
            enable_fp_fusion=True,  # No longer the default from Triton 3.10.
            grid=(kv_head_count if by_key else head_count, len(block_lists)),
            warmup=self.compile_only,
        )


class _TreeAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: TreeAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, lse = attention.run_forward(q, k, v)
        ctx.attention = attention
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse), grad = ctx.saved_tensors, grad.contiguous()
        grad_q, delta = ctx.attention.run_query_backward(q, k, v, out, lse, grad)
        return None, grad_q, *ctx.attention.run_key_backward(q, k, v, lse, delta, grad)
