"""The gated activation of an MLP (SwiGLU or GeGLU), as one Triton kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.cuda.modules import get_activation_name
from burnish.kernels.portable.row_padding import allocate_rows

_TILE_ENTRY_COUNT, _MAX_BLOCK_SIZE = 2048, 256


@triton.jit
def _compute_activation(x, IS_GELU: tl.constexpr):
    """The value and the derivative. SiLU and GELU's tanh form are both x * sigmoid(f(x))."""
    argument, argument_derivative = x, 1.0
    if IS_GELU:
        argument = 1.5957691216057308 * (x + 0.044715 * x * x * x)  # 2 * sqrt(2 / pi)
        argument_derivative = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    sigmoid = tl.sigmoid(argument)
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid) * argument_derivative)


@triton.jit(do_not_specialize=["row_count"])
def _activation_kernel(
    X, GRAD, OUT, out_stride, row_count,
    IS_GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Writes the activation to `OUT`, or with `GRAD`, the gradient of `X`."""
    BLOCK_COUNT: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows = ((tl.program_id(0) // BLOCK_COUNT).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % BLOCK_COUNT * BLOCK + tl.arange(0, BLOCK))[None, :]
    inputs, outputs = X + rows * 2 * WIDTH + columns, OUT + rows * out_stride + columns
    in_bounds = (rows < row_count) & (columns < WIDTH)
    gate = tl.load(inputs, in_bounds, other=0.0).to(tl.float32)
    up = tl.load(inputs + WIDTH, in_bounds, other=0.0).to(tl.float32)
    activated, derivative = _compute_activation(gate, IS_GELU)
    if GRAD is None:
        tl.store(outputs, activated * up, in_bounds)
    else:
        grad = tl.load(GRAD + rows * WIDTH + columns, in_bounds, other=0.0).to(tl.float32)
        tl.store(outputs, grad * up * derivative, in_bounds)
        tl.store(outputs + WIDTH, grad * activated, in_bounds)


def _launch(x: Tensor, grad: Tensor | None, is_gelu: bool, row_padding: int) -> Tensor:
    width = x.shape[1] // 2
    out_width = width if grad is None else 2 * width
    out = allocate_rows(len(x), out_width, row_padding, x.dtype, x.device)
    block_size = min(triton.next_power_of_2(width), _MAX_BLOCK_SIZE)
    tile_rows = _TILE_ENTRY_COUNT // block_size
    _activation_kernel[triton.cdiv(len(x), tile_rows) * triton.cdiv(width, block_size),](
        *(x, grad, out, out.stride(0), len(x)),
        IS_GELU=is_gelu,
        WIDTH=width,
        BLOCK=block_size,
        ROWS=tile_rows,
    )
    return out


class _ActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, is_gelu: bool, row_padding: int) -> Tensor:
        ctx.options = is_gelu, row_padding
        ctx.save_for_backward(x)
        return _launch(x, None, is_gelu, row_padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _launch(ctx.saved_tensors[0], grad.contiguous(), *ctx.options), None, None


def apply_gated_activation(
    x: Tensor, activation: Any, is_gated: bool, row_padding: int = 0
) -> Tensor:
    """As `fused.apply_activation`. The output and the gradient of `x` have `row_padding`."""
    assert is_gated
    is_gelu = get_activation_name(activation) == "gelu_tanh"
    return _ActivationFunction.apply(x.contiguous(), is_gelu, row_padding)
