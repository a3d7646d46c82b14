"""PyTorch's variable-length flash attention, for micro-batches with no shared prefix.

It calls the operators behind `varlen_attn`, because that function has no grouped queries in
torch 2.11 and no deterministic backward pass of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.kernels.portable.attention import AttentionConfig


class FlashAttention(NamedTuple):
    """Scaled q [tokens, heads, dim], and k and v [tokens, kv heads, dim], to q's shape."""

    offsets: Tensor  # [sequences + 1] int32
    max_length: int
    config: AttentionConfig

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, /) -> Tensor:
        return _FlashAttentionFunction.apply(self, q, k, v)


class _FlashAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: FlashAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        offsets, max_length, config = attention
        ctx.arguments = offsets, offsets, max_length, max_length, config.dropout, True  # Causal.
        left_window = config.window - 1 if config.window else -1
        ctx.options = {"scale": 1.0, "window_size_left": left_window, "window_size_right": 0}
        out, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *ctx.arguments, return_debug_mask=False, **ctx.options
        )
        ctx.save_for_backward(q, k, v, out, lse, rng_state, unused)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, rng_state, unused = ctx.saved_tensors
        previous_mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")  # Otherwise q's gradient uses atomic additions.
        try:
            return None, *torch.ops.aten._flash_attention_backward(
                grad.contiguous(), *tensors, *ctx.arguments, rng_state, unused, **ctx.options
            )
        finally:
            torch.set_deterministic_debug_mode(previous_mode)
