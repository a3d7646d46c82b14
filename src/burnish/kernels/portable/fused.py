"""The operations between a model's matmuls, as functions that `torch.compile` fuses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

Elementwise = Callable[[Tensor], Tensor]
COMPILE_OPTIONS: dict[str, Any] = {"compile_threads": 1, "size_asserts": False}


def add_residual(
    residual: Tensor, sublayer_output: Tensor, output_norm: Elementwise | None
) -> Tensor:
    if output_norm is None:
        return residual + sublayer_output
    return residual + output_norm(sublayer_output.float())


def add_and_normalize(
    residual: Tensor, sublayer_output: Tensor, output_norm: Elementwise | None, norm: Elementwise
) -> tuple[Tensor, Tensor]:
    """Add `sublayer_output` to the fp32 `residual`; return it and the next sublayer's input."""
    residual = add_residual(residual, sublayer_output, output_norm)
    # Rounding to bf16 halves the tensor that `norm` saves for backward. fp16 lacks the range.
    saves_bf16 = torch.compiler.is_compiling() and sublayer_output.dtype == torch.bfloat16
    norm_input = residual.bfloat16().float() if saves_bf16 else residual
    return residual, norm(norm_input).to(sublayer_output.dtype)


@dataclass(frozen=True)
class HeadConfig:
    """The head layout of a fused query, key and value projection."""

    query_head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    is_interleaved: bool = False  # Each head's q, k and v are adjacent, as in GPT-NeoX.


def split_heads(
    qkv: Tensor,
    heads: HeadConfig,
    q_norm: Elementwise | None,
    k_norm: Elementwise | None,
    rotation: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return queries (scaled), keys and values, each [tokens, heads, dim]."""
    if heads.is_interleaved:
        q, k, v = qkv.unflatten(1, (heads.query_head_count, 3, heads.head_dim)).unbind(2)
    else:
        head_counts = [heads.query_head_count, heads.kv_head_count, heads.kv_head_count]
        q, k, v = qkv.unflatten(1, (-1, heads.head_dim)).split(head_counts, dim=1)
    q, k = q.float(), k.float()
    q, k = q if q_norm is None else q_norm(q), k if k_norm is None else k_norm(k)
    if rotation is not None:
        q, k = _apply_rope(q, *rotation), _apply_rope(k, *rotation)
    return (q * heads.scale).to(qkv.dtype), k.to(qkv.dtype), v.contiguous()


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x`. `cos` and `sin` are [tokens, 1, rotary dim / 2]."""
    half_dim = cos.shape[-1]
    x1, x2, unrotated = x.split([half_dim, half_dim, x.shape[-1] - 2 * half_dim], dim=-1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unrotated], dim=-1)


def apply_activation(x: Tensor, activation: Elementwise, is_gated: bool) -> Tensor:
    if not is_gated:
        return activation(x)
    gate, up = x.chunk(2, dim=1)
    return activation(gate) * up


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, scale: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Return each row's loss [rows, 1], and the gradient of `scale * loss.sum()` for `logits`.

    `logits` may be overwritten.
    """
    scores, grad_scale = logits.float(), scale
    if softcap:
        tanh_scores = torch.tanh(scores / softcap)
        scores, grad_scale = tanh_scores * softcap, scale * (1 - tanh_scores**2)
    row_max = scores.amax(1, keepdim=True)
    target_scores = scores.gather(1, targets) - row_max
    exponentials = (
        scores - row_max if torch.compiler.is_compiling() else scores.sub_(row_max)
    ).exp_()
    row_sum = exponentials.sum(1, keepdim=True)
    target_logprobs = target_scores - row_sum.log()
    grad_logits = exponentials.mul_(grad_scale / row_sum).to(logits.dtype)
    # p - 1 is computed before rounding: in 16 bits a p close to 1 would round to exactly 1.
    grad_targets = target_logprobs.expm1() * grad_scale.expand_as(scores).gather(1, targets)
    return -target_logprobs, grad_logits.scatter_(1, targets, grad_targets.to(logits.dtype))


@dataclass(frozen=True)
class FusedFunctions:
    """The functions above, compiled or eager."""

    add_and_normalize: Callable[..., tuple[Tensor, Tensor]] = add_and_normalize
    split_heads: Callable[..., tuple[Tensor, Tensor, Tensor]] = split_heads
    apply_activation: Callable[..., Tensor] = apply_activation
    compute_cross_entropy: Callable[..., tuple[Tensor, Tensor]] = compute_cross_entropy


@cache
def get_compiled_functions() -> FusedFunctions:
    return FusedFunctions(*map(_compile_function, vars(FusedFunctions()).values()))


def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once for any number of tokens, with every other size fixed."""
    compiled_function = torch.compile(function, dynamic=False, options=COMPILE_OPTIONS)

    def call_compiled(*args: Any) -> Any:
        for arg in args:
            for tensor in arg if isinstance(arg, tuple) else (arg,):
                if isinstance(tensor, Tensor) and tensor.ndim > 1:
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled_function(*args)

    return call_compiled
