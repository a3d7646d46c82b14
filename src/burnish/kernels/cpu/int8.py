"""Matmuls of an int8 weight and activations quantized to int8, at twice the throughput of bf16.

They are faster only if the quantization is compiled.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.kernels.portable.fused import COMPILE_OPTIONS

# A few of a layer's input channels are far larger than the rest, and would set each row's scale.
# Quantized with the others, they add 0.04 to SmolLM2-135M's loss.
_OUTLIER_COUNT = 16


def _quantize_rows(x: Tensor, channel_scales: Tensor) -> tuple[Tensor, Tensor]:
    x = x * channel_scales
    row_scales = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (x * row_scales.reciprocal()).round().to(torch.int8), row_scales


def _dequantize_output(
    accumulator: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor, update: Tensor
) -> None:
    update.copy_(accumulator * row_scales * column_scales + bias + update)


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, options=COMPILE_OPTIONS)


def _multiply_int8(
    x: Tensor,
    input_scales: Tensor,
    codes: Tensor,
    output_scales: Tensor,
    bias: Tensor | None,
    update: Tensor,
) -> Tensor:
    """Compute `(x * input_scales) @ codes * output_scales + bias + update` into `update`."""
    x_codes, row_scales = _compile_function(_quantize_rows)(x.detach(), input_scales)
    bias = torch.zeros_like(output_scales) if bias is None else bias.float()
    accumulator = torch._int_mm(x_codes, codes)
    _compile_function(_dequantize_output)(accumulator, row_scales, output_scales, bias, update)
    return update


class Int8Weight(NamedTuple):
    """Replaces a `PreparedWeight` in a layer that has a LoRA adapter."""

    codes: Tensor  # [out, in]
    scales: Tensor  # [out]

    def forward(
        self, x: Tensor, bias: Tensor | None = None, lora_factors: Sequence[Tensor] = ()
    ) -> Tensor:
        lora_hidden, up = lora_factors
        # The outlier channels are computed in 16 bits, as part of the LoRA matmul.
        outliers = x.abs().amax(0).topk(min(_OUTLIER_COUNT, x.shape[1])).indices
        outlier_weight = (self.codes[:, outliers] * self.scales[:, None]).to(x.dtype)
        update = torch.cat([lora_hidden, x[:, outliers]], 1) @ torch.cat([up, outlier_weight], 1).T
        inlier_mask = torch.ones(x.shape[1]).index_fill_(0, outliers, 0)
        return _multiply_int8(x, inlier_mask, self.codes.T, self.scales, bias, update)

    def backward(self, grad_output: Tensor, update: Tensor | None = None) -> Tensor:
        input_width = self.codes.shape[1]
        if update is None:
            update = grad_output.new_zeros(len(grad_output), input_width)
        return _multiply_int8(
            grad_output, self.scales, self.codes, torch.ones(input_width), None, update
        )
