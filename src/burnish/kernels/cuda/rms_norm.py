"""The residual addition and the RMSNorm that follows it, as one Triton kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.cuda.modules import NormOptions, get_norm_options
from burnish.kernels.portable.row_padding import allocate_rows

_TILE_ENTRY_COUNT = 4096


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(
    RESIDUAL, X, WEIGHT, NEW_RESIDUAL, NORMALIZED, INVERSE_RMS, OUT,
    x_stride, out_stride, epsilon, row_count,
    WEIGHT_OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    in_bounds, offsets = (rows < row_count) & (columns < WIDTH), rows * WIDTH + columns
    x = tl.load(X + rows * x_stride + columns, in_bounds, other=0.0).to(tl.float32)
    if RESIDUAL is not None:
        x += tl.load(RESIDUAL + offsets, in_bounds, other=0.0)
        tl.store(NEW_RESIDUAL + offsets, x, in_bounds)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    normalized = x * inverse_rms
    weight = tl.load(WEIGHT + columns, columns < WIDTH, other=0.0).to(tl.float32) + WEIGHT_OFFSET
    tl.store(INVERSE_RMS + rows, inverse_rms, rows < row_count)
    tl.store(NORMALIZED + offsets, normalized, in_bounds)
    tl.store(OUT + rows * out_stride + columns, normalized * weight, in_bounds)


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    GRAD_NEW_RESIDUAL, GRAD_OUT, WEIGHT, NORMALIZED, INVERSE_RMS,
    GRAD_RESIDUAL, GRAD_X, GRAD_WEIGHT, grad_x_stride, row_count,
    WEIGHT_OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`GRAD_WEIGHT` gets one partial sum for each program."""
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    rows = (program * ROWS + tl.arange(0, ROWS))[:, None]
    in_bounds, offsets = (rows < row_count) & (columns < WIDTH), rows * WIDTH + columns
    grad_out = tl.load(GRAD_OUT + offsets, in_bounds, other=0.0).to(tl.float32)
    normalized = tl.load(NORMALIZED + offsets, in_bounds, other=0.0).to(tl.float32)
    inverse_rms = tl.load(INVERSE_RMS + rows, rows < row_count, other=0.0)
    weight = tl.load(WEIGHT + columns, columns < WIDTH, other=0.0).to(tl.float32) + WEIGHT_OFFSET
    grad = grad_out * weight
    grad_x = (grad - normalized * (tl.sum(grad * normalized, 1) / WIDTH)[:, None]) * inverse_rms
    if GRAD_RESIDUAL is not None:
        grad_x += tl.load(GRAD_NEW_RESIDUAL + offsets, in_bounds, other=0.0)
        tl.store(GRAD_RESIDUAL + offsets, grad_x, in_bounds)
    tl.store(GRAD_X + rows * grad_x_stride + columns, grad_x, in_bounds)
    if GRAD_WEIGHT is not None:
        grad_weight = tl.sum(grad_out * normalized, 0)[None, :]
        tl.store(GRAD_WEIGHT + program * WIDTH + columns, grad_weight, columns < WIDTH)


def _get_constants(width: int, options: NormOptions) -> dict[str, Any]:
    block_size = triton.next_power_of_2(width)
    return {
        "WEIGHT_OFFSET": options.weight_offset,
        "WIDTH": width,
        "BLOCK": block_size,
        "ROWS": max(_TILE_ENTRY_COUNT // block_size, 1),
        "num_warps": 8 if block_size <= _TILE_ENTRY_COUNT else 16,
    }


class _RMSNormFunction(torch.autograd.Function):
    """Saves the normalized input in the matmuls' type, which is half the size of the residual."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor | None,
        x: Tensor,
        weight: Tensor,
        options: NormOptions,
        dtype: torch.dtype,
        row_padding: int,
    ) -> tuple[Tensor | None, Tensor]:
        row_count, width = x.shape
        new_residual = None if residual is None else torch.empty_like(residual)
        normalized = x.new_empty(x.shape, dtype=dtype)
        inverse_rms = x.new_empty(row_count, dtype=torch.float32)
        out_dtype = torch.float32 if residual is None else dtype
        out = allocate_rows(row_count, width, row_padding, out_dtype, x.device)
        ctx.constants = _get_constants(width, options)
        ctx.program_count = triton.cdiv(row_count, ctx.constants["ROWS"])
        _forward_kernel[ctx.program_count,](
            *(residual, x, weight, new_residual, normalized, inverse_rms, out),
            *(x.stride(0), out.stride(0), options.epsilon, row_count),
            **ctx.constants,
        )
        ctx.x_dtype, ctx.row_padding = x.dtype, row_padding
        ctx.save_for_backward(weight, normalized, inverse_rms)
        return new_residual, out

    @staticmethod
    def backward(
        ctx: Any, grad_new_residual: Tensor | None, grad_out: Tensor
    ) -> tuple[Tensor | None, ...]:
        weight, normalized, inverse_rms = ctx.saved_tensors
        row_count, width = normalized.shape
        grad_x = allocate_rows(row_count, width, ctx.row_padding, ctx.x_dtype, weight.device)
        grad_residual = partial_sums = None
        if grad_new_residual is not None:
            grad_new_residual = grad_new_residual.contiguous()
            grad_residual = torch.empty_like(grad_new_residual)
        if ctx.needs_input_grad[2]:
            partial_sums = inverse_rms.new_empty((ctx.program_count, width))
        _backward_kernel[ctx.program_count,](
            *(grad_new_residual, grad_out.contiguous(), weight, normalized, inverse_rms),
            *(grad_residual, grad_x, partial_sums, grad_x.stride(0), row_count),
            **ctx.constants,
        )
        grad_weight = None if partial_sums is None else partial_sums.sum(0)
        return grad_residual, grad_x, grad_weight, None, None, None


def add_and_normalize(
    residual: Tensor, sublayer_output: Tensor, output_norm: Any, norm: Any, row_padding: int = 0
) -> tuple[Tensor, Tensor]:
    """As `fused.add_and_normalize`. The output and the input's gradient have `row_padding`."""
    dtype, sublayer_output = sublayer_output.dtype, sublayer_output.contiguous()
    if options := get_norm_options(output_norm):
        _, sublayer_output = _RMSNormFunction.apply(
            None, sublayer_output, output_norm.weight, options, dtype, row_padding
        )
    elif output_norm is not None:
        sublayer_output = output_norm(sublayer_output)
    return _RMSNormFunction.apply(
        residual.contiguous(),
        sublayer_output,
        norm.weight,
        get_norm_options(norm),
        dtype,
        row_padding,
    )
