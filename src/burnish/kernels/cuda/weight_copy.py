"""Any number of `WeightCopy`s in one Triton kernel launch, driven by a table of addresses."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.weight_copy import WeightCopy, get_dropped_bit_count, get_thresholds

_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 256


@triton.jit
def _copy_kernel(
    TABLE, SCALES, COPY_INDICES, FIELD_COUNT: tl.constexpr, DTYPE: tl.constexpr,
    DROPPED_BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    copy_index = tl.load(COPY_INDICES + tl.program_id(0))
    fields = TABLE + copy_index * FIELD_COUNT  # In the order of `_describe_copy`.
    source = tl.load(fields).to(tl.pointer_type(tl.float32))
    destination = tl.load(fields + 1).to(tl.pointer_type(DTYPE))
    threshold_address, offset_address = tl.load(fields + 2), tl.load(fields + 3)
    row_count, column_count = tl.load(fields + 4), tl.load(fields + 5)
    destination_stride, threshold_row_count = tl.load(fields + 6), tl.load(fields + 7)
    block = tl.program_id(0) - tl.load(fields + 8).to(tl.int32)

    blocks_per_row = tl.cdiv(column_count.to(tl.int32), BLOCK_COLUMNS)
    rows = (block // blocks_per_row * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    columns = (block % blocks_per_row * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    in_bounds = (rows < row_count) & (columns < column_count)
    values = tl.load(source + rows * column_count + columns, in_bounds, other=0.0)
    if offset_address != 0:
        offset = offset_address.to(tl.pointer_type(tl.float32))
        values -= tl.load(offset + columns, columns < column_count, other=0.0)
    values *= tl.load(SCALES + copy_index)
    if threshold_address != 0:
        thresholds = threshold_address.to(tl.pointer_type(tl.int32))
        threshold_rows = rows & (threshold_row_count - 1)  # The count is a power of 2.
        bits = values.to(tl.int32, bitcast=True)
        bits += tl.load(thresholds + threshold_rows * column_count + columns, in_bounds, other=0)
        values = (bits >> DROPPED_BITS << DROPPED_BITS).to(tl.float32, bitcast=True)
    tl.store(destination + rows * destination_stride + columns, values, in_bounds)


def _describe_copy(copy: WeightCopy, first_block: int) -> list[int]:
    source, destination = copy.source, copy.destination
    assert source.dtype == torch.float32 and source.is_contiguous()
    assert source.shape == destination.shape and destination.stride(1) == 1
    threshold_address = threshold_row_count = 0
    if copy.is_dithered and destination.dtype != torch.float32:
        thresholds = get_thresholds(source, destination.dtype)  # Cached, so the address is stable.
        threshold_address, threshold_row_count = thresholds.data_ptr(), len(thresholds)
    return [
        *(source.data_ptr(), destination.data_ptr(), threshold_address),
        0 if copy.offset is None else copy.offset.data_ptr(),
        *(*source.shape, destination.stride(0), threshold_row_count, first_block),
    ]


class FusedWeightCopies:
    """As `weight_copy.copy_weights`, for fp32 sources and one destination type."""

    def __init__(self, copies: Sequence[WeightCopy]) -> None:
        self.copies = copies  # Keeps the memory in the table allocated.
        self.dtype, device = copies[0].destination.dtype, copies[0].destination.device
        shapes = np.array([copy.source.shape for copy in copies])
        block_counts = (-(-shapes // (_BLOCK_ROWS, _BLOCK_COLUMNS))).prod(axis=1)
        first_blocks = np.cumsum(block_counts) - block_counts
        table = np.array([*map(_describe_copy, copies, first_blocks)], np.int64)
        scales = np.array([copy.scale for copy in copies], np.float32)
        copy_indices = np.arange(len(copies), dtype=np.int32).repeat(block_counts)
        self.tensors = [copy_to_device(array, device) for array in (table, scales, copy_indices)]

    def __call__(self) -> None:
        table, _, copy_indices = self.tensors
        _copy_kernel[len(copy_indices),](
            *self.tensors,
            FIELD_COUNT=table.shape[1],
            DTYPE=getattr(tl, str(self.dtype).removeprefix("torch.")),
            DROPPED_BITS=get_dropped_bit_count(self.dtype),
            BLOCK_ROWS=_BLOCK_ROWS,
            BLOCK_COLUMNS=_BLOCK_COLUMNS,
            num_warps=8,
        )
