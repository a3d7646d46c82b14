"""The `ends` mask as lists of blocks for the Triton attention kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from burnish.kernels.cuda.config import Tile


class TreeMask:
    """The mask of one micro-batch, shared by its layers. It never synchronizes with the host.

    Key j is visible to the queries j <= i < ends[j] whose position is less than `window` past j's.
    The first `prefix_length` tokens have keys and values, but no queries.
    """

    def __init__(
        self, ends: Tensor, positions: Tensor, window: int | None = None, prefix_length: int = 0
    ) -> None:
        self.ends, self.positions, self.window = ends.int(), positions.int(), window or 0
        self.prefix_length = prefix_length
        self._block_lists: dict[tuple[int, int, bool], tuple[Tensor, Tensor]] = {}

    def get_block_lists(self, tile: Tile, by_key: bool) -> tuple[Tensor, Tensor]:
        """For each query (or key) block: the other side's block indices, unmasked ones first.

        Also returns [blocks, 2] counts: the unmasked blocks, and all visible blocks.
        """
        key = tile.query_count, tile.key_count, by_key
        if key not in self._block_lists:
            ranks = self._classify_mask_blocks(tile.query_count, tile.key_count)
            ranks = ranks.T.contiguous() if by_key else ranks
            counts = torch.stack([(ranks < limit).sum(1) for limit in (1, 2)], 1)
            self._block_lists[key] = ranks.argsort(dim=1, stable=True).int(), counts.int()
        return self._block_lists[key]

    def _classify_mask_blocks(self, query_count: int, key_count: int) -> Tensor:
        """[query blocks, key blocks]: 0 if unmasked, 1 if partly masked, 2 if fully masked."""
        length, device = len(self.ends), self.ends.device
        query_start = torch.arange(0, length, query_count, device=device)[:, None]
        key_start = torch.arange(0, length, key_count, device=device)
        query_stop = query_start + query_count
        min_end, max_end = _compute_block_bounds(self.ends, key_count)
        visible = (key_start < query_stop) & (max_end > query_start)
        unmasked = (key_start + key_count <= query_start + 1) & (min_end >= query_stop)
        if self.window:
            min_query, max_query = _compute_block_bounds(self.positions, query_count)
            min_key, max_key = _compute_block_bounds(self.positions, key_count)
            visible &= min_query[:, None] - max_key < self.window
            unmasked &= max_query[:, None] - min_key < self.window
        if self.prefix_length:
            visible &= query_stop > self.prefix_length
            unmasked &= visible
        return 2 - visible.to(torch.int8) - unmasked.to(torch.int8)


def _compute_block_bounds(values: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    padded = functional.pad(values, (0, -len(values) % block_size))
    return padded.view(-1, block_size).aminmax(dim=1)
