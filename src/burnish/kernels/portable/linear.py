"""Matmuls with a weight that is prepared once and used many times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from burnish.kernels.device import HAS_AVX512, IS_X86, is_onednn_dtype

# oneDNN blocks a matmul's rows by a divisor of their count, so 511 take a third longer than 512.
ROW_MULTIPLE = 32


@dataclass(frozen=True)
class PreparedWeight:
    """A weight in the memory layouts of the forward and the backward matmul."""

    weight: Tensor  # [out, in]
    transposed: Tensor

    def forward(
        self, x: Tensor, bias: Tensor | None = None, lora_factors: Sequence[Tensor] = ()
    ) -> Tensor:
        """Compute `x @ weight.T + bias + lora_factors[0] @ lora_factors[1].T`."""
        update = lora_factors[0] @ lora_factors[1].T if lora_factors else None
        return apply_linear(x, self.weight, bias, update)

    def backward(self, grad_output: Tensor, update: Tensor | None = None) -> Tensor:
        """Compute `grad_output @ weight + update`."""
        return apply_linear(grad_output, self.transposed, update=update)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def split_rows(*matrices: Tensor, row_multiple: int = 64) -> Iterator[tuple[Tensor, ...]]:
    """Split `matrices` into matching row chunks. On a CPU their size is a multiple of `least`.

    Temporaries then fit the cache and do not fragment the heap. A GPU gets a single chunk.
    """
    chunk_row_count = len(matrices[0])
    if matrices[0].is_cpu:
        chunk_row_count = max(2**20 // matrices[0].shape[1] // row_multiple, 1) * row_multiple
    return zip(*(matrix.split(chunk_row_count) for matrix in matrices), strict=True)


def uses_onednn(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and IS_X86 and is_onednn_dtype(dtype)


def prefers_onednn(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether oneDNN is faster than torch's default for a matmul with many rows.

    In fp32 torch calls MKL, which does not use AVX-512 on AMD CPUs. There oneDNN is twice as fast.
    With only AVX2 it is a tenth slower.
    """
    return uses_onednn(dtype, device) and (dtype != torch.float32 or HAS_AVX512)


def pack_weight(weight: Tensor) -> Tensor:
    """Reorder `weight` into oneDNN's blocked layout, which each matmul would otherwise redo."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 1024)


def prepare_weight(weight: Tensor, should_pack: bool) -> PreparedWeight:
    if should_pack and prefers_onednn(weight.dtype, weight.device):
        return PreparedWeight(pack_weight(weight), pack_weight(weight.T))
    return PreparedWeight(weight, weight.T)


def _should_bypass_mkl(left: Tensor, column_count: int) -> bool:
    is_large_fp32 = left.dtype == torch.float32 and left.shape[-2:].numel() * column_count >= 2**22
    return is_large_fp32 and prefers_onednn(left.dtype, left.device)


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right`, for matrices or batches of matrices."""
    if not _should_bypass_mkl(left, right.shape[-1]):
        return left @ right
    if left.ndim == 3:
        return torch.stack([*map(multiply_matrices, left, right)])
    if left.T.is_contiguous() and len(left) > 4 * right.shape[1]:  # Transpose the smaller one.
        return apply_linear(right.T, left).T
    return apply_linear(left, right.T)


def accumulate_matmul(accumulator: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """Compute `accumulator += scale * left @ right`, accumulating in fp32 inside the matmul."""
    if accumulator.is_cpu or left.dtype == accumulator.dtype:  # CPU matmuls have no `out_dtype`.
        accumulator.addmm_(left.float(), right.float(), alpha=scale)
    else:
        torch.addmm(accumulator, left, right, out_dtype=torch.float32, alpha=scale, out=accumulator)


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, update: Tensor | None = None
) -> Tensor:
    """Compute `x @ weight.T + bias + update`, which may overwrite `update`.

    `update` is added in the fp32 accumulator. Early in training an adapter's update is so small
    that it would be lost if added to an output that is already rounded to 16 bits.
    """
    if weight.is_mkldnn or _should_bypass_mkl(x, len(weight)):
        if update is None:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(x, update, weight, bias, "add")
    if update is None:
        return functional.linear(x, weight, bias)
    update.addmm_(x, weight.T)
    return update if bias is None else update.add_(bias)
