"""Matrices whose rows are followed by unused columns.

A LoRA layer writes its low-rank activations into those columns, so that one matmul computes both
the frozen layer and the adapter.
"""

import torch
from torch import Tensor


def allocate_rows(
    row_count: int, width: int, padding: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Allocate an uninitialized [row_count, width] matrix with `padding` unused columns per row."""
    storage = torch.empty((row_count, width + padding), dtype=dtype, device=device)
    return storage[:, :width].detach()  # A custom autograd function should not return a view.


def has_row_padding(matrix: Tensor, padding: int) -> bool:
    return padding > 0 and matrix.stride() == (matrix.shape[1] + padding, 1)


def extend_rows(matrix: Tensor, column_count: int) -> Tensor:
    """Return `matrix` followed by `column_count` of its padding columns, in the same storage.

    The result has its own version counter: writing to the padding does not invalidate a `matrix`
    that autograd has saved.
    """
    return matrix.data.as_strided((len(matrix), matrix.shape[1] + column_count), matrix.stride())
