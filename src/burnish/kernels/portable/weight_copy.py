"""Copies from trainable parameters to the working copies that the matmuls read."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.kernels.portable.linear import split_rows


class WeightCopy(NamedTuple):
    """`destination = (source - offset) * scale`, for two matrices.

    With round-to-nearest, a weight would not change until its updates add up to half a 16-bit ULP,
    which takes dozens of steps at typical learning rates. A dithered copy rounds each element up
    past a fixed per-element threshold, so that a proportional fraction of the elements changes.
    """

    source: Tensor
    destination: Tensor
    is_dithered: bool = False
    scale: float = 1.0
    offset: Tensor | None = None  # [columns]


def get_dropped_bit_count(dtype: torch.dtype) -> int:
    """Return the number of fp32's mantissa bits that `dtype` lacks."""
    return {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}[dtype]


def get_thresholds(source: Tensor, dtype: torch.dtype) -> Tensor:
    """Return dithering thresholds for up to 64 rows of `source`. They repeat for later rows."""
    shape = math.gcd(len(source), 64), source.shape[1]
    return _create_thresholds(shape, get_dropped_bit_count(dtype), source.device)


@cache
def _create_thresholds(shape: tuple[int, int], bit_count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**bit_count, shape, generator=generator).to(device, torch.int32)


def _apply_dithering(source: Tensor, dtype: torch.dtype) -> Tensor:
    thresholds = get_thresholds(source, dtype)
    bits = source.view(torch.int32).unflatten(0, (-1, len(thresholds))) + thresholds
    return bits.bitwise_and_(-1 << get_dropped_bit_count(dtype)).view(torch.float32).flatten(0, 1)


def _copy_in_chunks(copy: WeightCopy) -> None:
    for source, destination in split_rows(copy.source, copy.destination):
        if copy.offset is not None:
            source = source - copy.offset
        if copy.scale != 1:
            source = source * copy.scale
        if copy.is_dithered and source.dtype != destination.dtype:
            source = _apply_dithering(source, destination.dtype)
        destination.copy_(source)


@torch.no_grad()
def copy_weights(copies: Sequence[WeightCopy]) -> None:
    foreach_copies = []
    for copy in copies:
        if copy.is_dithered or copy.offset is not None:
            _copy_in_chunks(copy)
        else:
            foreach_copies.append(copy)
    if foreach_copies:
        sources = torch._foreach_mul(
            [copy.source for copy in foreach_copies], [copy.scale for copy in foreach_copies]
        )
        torch._foreach_copy_([copy.destination for copy in foreach_copies], sources)
