"""Splits a joined query, key and value projection, with the heads' RMSNorm and RoPE, in Triton.

A tile has one row for each of some (token, head) pairs, in the two halves that RoPE rotates. The
grid's second axis selects the queries, the keys or the values.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.cuda.modules import NormOptions, get_norm_options
from burnish.kernels.portable import fused
from burnish.kernels.portable.fused import HeadConfig
from burnish.kernels.portable.row_padding import allocate_rows

_TILE_ENTRY_COUNT = 2048  # In each half.


@triton.jit
def _index_tile(
    token_count, COUNT: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    """Each row's token, each entry's offset within its token's heads, and the bounds mask."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, columns = (rows // COUNT).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    return tokens, rows % COUNT * 2 * HALF + columns, (tokens < token_count) & (columns < HALF)


@triton.jit
def _load_halves(pointers, in_bounds, HALF: tl.constexpr):
    first = tl.load(pointers, in_bounds, other=0.0).to(tl.float32)
    return first, tl.load(pointers + HALF, in_bounds, other=0.0).to(tl.float32)


@triton.jit
def _store_halves(pointers, first, second, in_bounds, HALF: tl.constexpr):
    tl.store(pointers, first, in_bounds)
    tl.store(pointers + HALF, second, in_bounds)


@triton.jit
def _compute_inverse_rms(first, second, epsilon, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]


@triton.jit
def _rotate_halves(
    first, second, COS, SIN, tokens, in_bounds, SIGN: tl.constexpr, HALF: tl.constexpr
):  # fmt: skip
    offsets = tokens * HALF + tl.arange(0, first.shape[1])[None, :]
    cos = tl.load(COS + offsets, in_bounds, other=0.0)
    sin = tl.load(SIN + offsets, in_bounds, other=0.0) * SIGN
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _split_tile(
    QKV, OUT, WEIGHT, COS, SIN, scale, epsilon, token_count, WEIGHT_OFFSET: tl.constexpr,
    START: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """For the `COUNT` heads that begin at column `START` of `QKV`."""
    if tl.program_id(0) * ROWS < token_count * COUNT:
        tokens, offsets, in_bounds = _index_tile(token_count, COUNT, HALF, BLOCK, ROWS)
        first, second = _load_halves(QKV + tokens * WIDTH + START + offsets, in_bounds, HALF)
        if WEIGHT is not None:
            inverse_rms = _compute_inverse_rms(first, second, epsilon, HALF)
            columns = tl.arange(0, BLOCK)[None, :]
            first_weight, second_weight = _load_halves(WEIGHT + columns, columns < HALF, HALF)
            first = first * inverse_rms * (first_weight + WEIGHT_OFFSET)
            second = second * inverse_rms * (second_weight + WEIGHT_OFFSET)
        if COS is not None:
            first, second = _rotate_halves(first, second, COS, SIN, tokens, in_bounds, 1, HALF)
        pointers = OUT + tokens * COUNT * 2 * HALF + offsets
        _store_halves(pointers, first * scale, second * scale, in_bounds, HALF)


@triton.jit
def _split_tile_backward(
    QKV, GRAD_OUT, GRAD_QKV, WEIGHT, GRAD_WEIGHT, COS, SIN, scale, epsilon, grad_stride,
    token_count, WEIGHT_OFFSET: tl.constexpr, START: tl.constexpr, COUNT: tl.constexpr,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`GRAD_WEIGHT` gets one partial sum for each program."""
    if tl.program_id(0) * ROWS < token_count * COUNT:
        tokens, offsets, in_bounds = _index_tile(token_count, COUNT, HALF, BLOCK, ROWS)
        pointers = GRAD_OUT + tokens * COUNT * 2 * HALF + offsets
        grad_first, grad_second = _load_halves(pointers, in_bounds, HALF)
        grad_first, grad_second = grad_first * scale, grad_second * scale
        if COS is not None:
            grad_first, grad_second = _rotate_halves(
                grad_first, grad_second, COS, SIN, tokens, in_bounds, -1, HALF
            )
        if WEIGHT is not None:
            first, second = _load_halves(QKV + tokens * WIDTH + START + offsets, in_bounds, HALF)
            inverse_rms = _compute_inverse_rms(first, second, epsilon, HALF)
            first, second = first * inverse_rms, second * inverse_rms
            columns = tl.arange(0, BLOCK)[None, :]
            if GRAD_WEIGHT is not None:
                _store_halves(
                    GRAD_WEIGHT + tl.program_id(0) * 2 * HALF + columns,
                    tl.sum(grad_first * first, 0)[None, :],
                    tl.sum(grad_second * second, 0)[None, :],
                    columns < HALF,
                    HALF,
                )
            first_weight, second_weight = _load_halves(WEIGHT + columns, columns < HALF, HALF)
            grad_first *= first_weight + WEIGHT_OFFSET
            grad_second *= second_weight + WEIGHT_OFFSET
            mean = tl.sum(grad_first * first + grad_second * second, 1)[:, None] / (2 * HALF)
            grad_first = (grad_first - first * mean) * inverse_rms
            grad_second = (grad_second - second * mean) * inverse_rms
        grad_pointers = GRAD_QKV + tokens * grad_stride + START + offsets
        _store_halves(grad_pointers, grad_first, grad_second, in_bounds, HALF)


@triton.jit(do_not_specialize=["token_count"])
def _forward_kernel(
    QKV, Q_WEIGHT, K_WEIGHT, COS, SIN, Q, K, V, token_count, scale, epsilon,
    WEIGHT_OFFSET: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    if tl.program_id(1) == 0:
        _split_tile(
            QKV, Q, Q_WEIGHT, COS, SIN, scale, epsilon, token_count,
            WEIGHT_OFFSET, 0, HEADS, WIDTH, HALF, BLOCK, ROWS,
        )  # fmt: skip
    elif tl.program_id(1) == 1:
        _split_tile(
            QKV, K, K_WEIGHT, COS, SIN, 1.0, epsilon, token_count,
            WEIGHT_OFFSET, HEADS * 2 * HALF, KV_HEADS, WIDTH, HALF, BLOCK, ROWS,
        )  # fmt: skip
    else:
        _split_tile(
            QKV, V, None, None, None, 1.0, epsilon, token_count,
            WEIGHT_OFFSET, (HEADS + KV_HEADS) * 2 * HALF, KV_HEADS, WIDTH, HALF, BLOCK, ROWS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["token_count"])
def _backward_kernel(
    GRAD_Q, GRAD_K, GRAD_V, QKV, Q_WEIGHT, K_WEIGHT, COS, SIN,
    GRAD_QKV, GRAD_Q_WEIGHT, GRAD_K_WEIGHT, grad_stride, token_count, scale, epsilon,
    WEIGHT_OFFSET: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    if tl.program_id(1) == 0:
        _split_tile_backward(
            QKV, GRAD_Q, GRAD_QKV, Q_WEIGHT, GRAD_Q_WEIGHT, COS, SIN, scale, epsilon, grad_stride,
            token_count, WEIGHT_OFFSET, 0, HEADS, WIDTH, HALF, BLOCK, ROWS,
        )  # fmt: skip
    elif tl.program_id(1) == 1:
        _split_tile_backward(
            QKV, GRAD_K, GRAD_QKV, K_WEIGHT, GRAD_K_WEIGHT, COS, SIN, 1.0, epsilon, grad_stride,
            token_count, WEIGHT_OFFSET, HEADS * 2 * HALF, KV_HEADS, WIDTH, HALF, BLOCK, ROWS,
        )  # fmt: skip
    else:
        _split_tile_backward(
            QKV, GRAD_V, GRAD_QKV, None, None, None, None, 1.0, epsilon, grad_stride, token_count,
            WEIGHT_OFFSET, (HEADS + KV_HEADS) * 2 * HALF, KV_HEADS, WIDTH, HALF, BLOCK, ROWS,
        )  # fmt: skip


def _get_constants(qkv: Tensor, heads: HeadConfig, options: NormOptions) -> dict[str, Any]:
    block_size = triton.next_power_of_2(heads.head_dim // 2)
    return {
        "token_count": len(qkv),
        "scale": float(heads.scale),
        "epsilon": options.epsilon,
        "WEIGHT_OFFSET": options.weight_offset,
        "HEADS": heads.query_head_count,
        "KV_HEADS": heads.kv_head_count,
        "WIDTH": qkv.shape[1],
        "HALF": heads.head_dim // 2,
        "BLOCK": block_size,
        "ROWS": _TILE_ENTRY_COUNT // block_size,
        "num_warps": 8,
    }


class _SplitHeadsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        rotation: tuple[Tensor, Tensor],
        heads: HeadConfig,
        options: NormOptions,
        row_padding: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        counts = heads.query_head_count, heads.kv_head_count, heads.kv_head_count
        q, k, v = (qkv.new_empty((len(qkv), count, heads.head_dim)) for count in counts)
        ctx.constants, ctx.shape = _get_constants(qkv, heads, options), qkv.shape
        ctx.program_counts = [triton.cdiv(len(qkv) * n, ctx.constants["ROWS"]) for n in counts[:2]]
        _forward_kernel[ctx.program_counts[0], 3](
            qkv, q_weight, k_weight, *rotation, q, k, v, **ctx.constants
        )
        ctx.row_padding = row_padding
        ctx.save_for_backward(None if q_weight is None else qkv, q_weight, k_weight, *rotation)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (token_count, width), grad_q = ctx.shape, grads[0]
        grad_qkv = allocate_rows(token_count, width, ctx.row_padding, grad_q.dtype, grad_q.device)
        partial_sums = [
            grad_q.new_empty((program_count, grad_q.shape[2]), dtype=torch.float32)
            if is_trained
            else None
            for program_count, is_trained in zip(
                ctx.program_counts, ctx.needs_input_grad[1:3], strict=True
            )
        ]
        _backward_kernel[ctx.program_counts[0], 3](
            *(grad.contiguous() for grad in grads),
            *(*ctx.saved_tensors, grad_qkv, *partial_sums, grad_qkv.stride(0)),
            **ctx.constants,
        )
        grad_weights = [None if sums is None else sums.sum(0) for sums in partial_sums]
        return grad_qkv, *grad_weights, None, None, None, None


def split_heads(
    qkv: Tensor,
    heads: HeadConfig,
    q_norm: Any,
    k_norm: Any,
    rotation: tuple[Tensor, Tensor] | None,
    row_padding: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `fused.split_heads`, where RoPE rotates whole heads. `row_padding` is the gradient's."""
    if rotation is None or not heads.kv_head_count:  # A minority of a model's layers.
        return fused.split_heads(qkv, heads, q_norm, k_norm, rotation)
    weights = (None, None) if q_norm is None else (q_norm.weight, k_norm.weight)
    options = get_norm_options(q_norm) or NormOptions(0.0, 0.0)
    return _SplitHeadsFunction.apply(
        qkv.contiguous(), *weights, rotation, heads, options, row_padding
    )
