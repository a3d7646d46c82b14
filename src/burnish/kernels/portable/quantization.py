"""8-bit and 4-bit weight quantization, in bitsandbytes' storage format."""

import importlib.util
import logging
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from burnish.utils.errors import UserError


@cache
def has_bitsandbytes() -> bool:
    """Import bitsandbytes if it is installed, blocking its download of an inference-only kernel."""
    if not importlib.util.find_spec("bitsandbytes"):
        return False
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels_module = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if kernels_module:
            sys.modules["kernels"] = kernels_module
    return True


def require_bitsandbytes(feature_name: str) -> Any:
    if not has_bitsandbytes():
        raise UserError(f"{feature_name} needs bitsandbytes. Run `pip install bitsandbytes`.")
    return sys.modules["bitsandbytes"]


@dataclass(frozen=True)
class QuantizationFormat:
    quant_type: str  # int8 has a scale for each row; nf4 and fp4 have one for each block.
    shape: tuple[int, ...]
    block_size: int = 64

    def view_codes(self, codes: Tensor) -> Tensor:
        """View `codes` as integers. FSDP stores them in another 8-bit dtype."""
        return codes.view(torch.int8 if self.quant_type == "int8" else torch.uint8)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and the scales of `weight`."""
        weight = weight.float().contiguous()
        if self.quant_type == "int8":
            scales = weight.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
            return (weight / scales).round_().to(torch.int8), scales
        codes, state = require_bitsandbytes(self.quant_type).functional.quantize_4bit(
            weight, blocksize=self.block_size, quant_type=self.quant_type
        )
        return codes, state.absmax

    def dequantize(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        codes = self.view_codes(codes)
        if self.quant_type == "int8":
            return torch.mul(codes, scales, out=torch.empty_like(codes, dtype=dtype))
        shape = self.shape
        if shape[1] % self.block_size:  # The CPU kernel requires complete blocks in each row.
            shape = 1, shape[0] * shape[1]
        dequantize_4bit = torch.ops.bitsandbytes.dequantize_4bit
        return dequantize_4bit(codes, scales, self.block_size, self.quant_type, shape, dtype).view(
            self.shape
        )

    def dequantize_into(self, codes: Tensor, scales: Tensor, out: Tensor) -> None:
        """Dequantize into `out`, which must be contiguous."""
        codes = self.view_codes(codes)
        if self.quant_type == "int8":
            torch.mul(codes, scales, out=out)
        elif out.is_cuda:  # bitsandbytes has no CPU kernel for this overload.
            dequantize_4bit = torch.ops.bitsandbytes.dequantize_4bit.out
            dequantize_4bit(
                codes, scales, self.block_size, self.quant_type, self.shape, out.dtype, out=out
            )
        else:
            out.copy_(self.dequantize(codes, scales, out.dtype))
