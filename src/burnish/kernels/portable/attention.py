"""Causal attention over packed sequences, in which each sequence attends only to itself.

`ends` defines the mask: key j is visible to the queries j <= i < ends[j]. ends[j] is the end of
j's sequence or, in a shared prefix, the end of the last sequence that shares it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.dropout import create_dropout_mask, draw_seed
from burnish.kernels.portable.linear import multiply_matrices, round_up

# Wider tiles recompute their attention weights in the backward pass, which keeps memory linear.
MAX_SAVED_KEY_COUNT = 512
# Softmax is a third slower on a CPU when its rows end in a partial vector.
KEY_MULTIPLE = 32
# oneDNN generates code for each new shape, which took a quarter of the time with tiles of any size.
_QUERY_MULTIPLE = 16


@dataclass(frozen=True)
class AttentionConfig:
    """One layer's sliding window, logit softcap, attention dropout and attention sink."""

    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    has_sink: bool = False


class AttentionFunction(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, /) -> Tensor:
        """Map scaled `q` [tokens, heads, dim] and `k`, `v` [tokens, kv heads, dim] to q's shape."""


def plan_tiled_attention(
    positions: np.ndarray,
    ends: np.ndarray,
    config: AttentionConfig,
    dtype: torch.dtype,
    device: torch.device,
    prefix_length: int = 0,
) -> AttentionFunction:
    """Return the attention function for one micro-batch, for all layers with this `config`.

    The first `prefix_length` tokens have keys and values, but no queries.
    """
    is_last_token = ends[prefix_length:-1] == np.arange(prefix_length + 1, len(ends))
    starts = prefix_length + np.flatnonzero(np.r_[True, is_last_token])
    boundaries = np.r_[starts, len(ends)]
    tiles = [
        _create_tile(queries, prefix_length, positions, ends, config.window, dtype, device)
        for queries in _split_queries(boundaries.tolist(), 256 if device.type == "cpu" else 1024)
    ]
    return partial(_TiledAttention.apply, tiles, config)


class _Tile(NamedTuple):
    queries: slice
    keys: slice | Tensor  # Indices if the keys are not contiguous, as with a shared prefix.
    mask: Tensor  # [queries, 1, n], added to the scores of the last n keys. The rest are unmasked.
    key_count: int


def _split_queries(boundaries: list[int], max_query_count: int) -> Iterator[slice]:
    """Yield about one query slice per sequence, splitting long ones and merging very short ones."""
    start, end = boundaries[0], boundaries[-1]
    for boundary, next_boundary in zip(boundaries[1:], [*boundaries[2:], math.inf], strict=True):
        if next_boundary - start > max_query_count // 2:
            for tile_count in range(math.ceil((boundary - start) / max_query_count), 0, -1):
                length = round_up(math.ceil((boundary - start) / tile_count), _QUERY_MULTIPLE)
                stop = min(start + length, end)
                yield slice(start, stop)
                start = stop


def _create_tile(
    queries: slice,
    prefix_length: int,
    positions: np.ndarray,
    ends: np.ndarray,
    window: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> _Tile:
    is_visible = ends[: queries.stop] > queries.start
    if window:
        is_visible &= positions[: queries.stop] > positions[queries].min() - window
    visible_keys = np.flatnonzero(is_visible)
    first_key, key_count = int(visible_keys[0]), round_up(len(visible_keys), KEY_MULTIPLE)
    keys: slice | Tensor
    if queries.stop - first_key <= key_count:
        key_stop = min(first_key + key_count, len(ends))
        keys = slice(max(key_stop - key_count, 0), key_stop)
        key_indices = np.arange(keys.start, keys.stop)
        is_padding = np.zeros(1, bool)
    else:
        key_indices = np.pad(visible_keys, (0, key_count - len(visible_keys)))
        is_padding = np.arange(key_count) >= len(visible_keys)
        keys = copy_to_device(key_indices, device)

    query_indices = np.arange(queries.start, queries.stop)[:, None]
    is_masked = (key_indices > query_indices) | (query_indices >= ends[key_indices]) | is_padding
    if window:
        is_masked |= positions[query_indices] - positions[key_indices] >= window
    mask_start = int(is_masked.any(axis=0).argmax()) // KEY_MULTIPLE * KEY_MULTIPLE
    mask = torch.from_numpy(np.where(is_masked[:, None, mask_start:], -np.inf, 0)).to(dtype)
    query_rows = slice(queries.start - prefix_length, queries.stop - prefix_length)
    return _Tile(query_rows, keys, copy_to_device(mask, device), len(key_indices))


def _gather_tile(x: Tensor, indices: slice | Tensor) -> Tensor:
    """Select `indices` of `x` [tokens, kv heads, group, dim] as [kv heads, tokens * group, dim]."""
    rows = x[indices] if isinstance(indices, slice) else x.index_select(0, indices)
    return rows.transpose(0, 1).flatten(1, 2).contiguous()


def _accumulate_tile(destination: Tensor, indices: slice | Tensor, x: Tensor) -> None:
    """Add `x` [kv heads, tokens, dim] to `destination` [tokens, kv heads, dim] at `indices`."""
    if isinstance(indices, slice):
        destination[indices].transpose(0, 1).add_(x)
    else:
        rows = x.transpose(0, 1).to(destination.dtype, memory_format=torch.contiguous_format)
        destination.index_add_(0, indices, rows)


def _scatter_tile(destination: Tensor, indices: slice, x: Tensor) -> None:
    destination[indices].transpose(0, 1).copy_(x.unflatten(1, (-1, destination.shape[2])))


class _TileActivations(NamedTuple):
    """A tile's inputs and attention weights, all that its backward pass needs."""

    q: Tensor
    k: Tensor
    v: Tensor
    probabilities: Tensor
    softcap_derivative: Tensor | None
    dropout_mask: Tensor | None

    def apply_dropout(self) -> Tensor:
        if self.dropout_mask is None:
            return self.probabilities
        return self.probabilities * self.dropout_mask


def _compute_activations(
    tiles: list[_Tile], config: AttentionConfig, seed: int, q: Tensor, k: Tensor, v: Tensor
) -> Iterator[_TileActivations]:
    for queries, keys, mask, _ in tiles:
        tile_q = _gather_tile(q, queries)
        tile_k, tile_v = _gather_tile(k, keys), _gather_tile(v, keys)
        scores = multiply_matrices(tile_q, tile_k.mT)
        softcap_derivative = dropout_mask = None
        if config.softcap:
            tanh_scores = torch.tanh(scores.float() / config.softcap)
            scores = (tanh_scores * config.softcap).to(q.dtype)
            softcap_derivative = (1 - tanh_scores**2).to(q.dtype)
        scores.unflatten(1, (len(mask), -1))[..., -mask.shape[2] :].add_(mask)
        if config.dropout:
            dropout_mask = create_dropout_mask(scores, config.dropout, seed + queries.start)
        yield _TileActivations(
            tile_q, tile_k, tile_v, scores.softmax(-1), softcap_derivative, dropout_mask
        )


class _TiledAttention(torch.autograd.Function):
    """Attention as matmuls on tiles that fit the cache and skip fully masked keys.

    On a CPU this is faster than PyTorch's fused kernel at every length, mostly in backward.
    """

    @staticmethod
    def forward(
        ctx: Any, tiles: list[_Tile], config: AttentionConfig, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        q, k, v = (x.unflatten(1, (k.shape[1], -1)) for x in (q, k, v))
        ctx.tiles, ctx.config, ctx.kv_shape = tiles, config, k.shape
        ctx.seed = draw_seed() if config.dropout else 0
        ctx.saves_activations = all(
            tile.key_count <= MAX_SAVED_KEY_COUNT + KEY_MULTIPLE for tile in tiles
        )
        output = q.new_empty(q.shape)
        saved: list[Any] = []
        all_activations = _compute_activations(tiles, config, ctx.seed, q, k, v)
        for tile, activations in zip(tiles, all_activations, strict=True):
            _scatter_tile(
                output, tile.queries, multiply_matrices(activations.apply_dropout(), activations.v)
            )
            if ctx.saves_activations:
                saved += activations
        ctx.save_for_backward(*(saved if ctx.saves_activations else (q, k, v)))
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, field_count = ctx.saved_tensors, len(_TileActivations._fields)
        all_activations: Iterator[_TileActivations]
        if ctx.saves_activations:
            all_activations = (
                _TileActivations(*saved[start : start + field_count])
                for start in range(0, len(saved), field_count)
            )
        else:
            all_activations = _compute_activations(ctx.tiles, ctx.config, ctx.seed, *saved)
        token_count, kv_head_count, _, head_dim = ctx.kv_shape
        grad_output = grad_output.unflatten(1, (kv_head_count, -1))
        grad_q = grad_output.new_empty(grad_output.shape)
        # The key gradients of a long sequence accumulate over many tiles.
        accumulator_dtype = grad_output.dtype if ctx.saves_activations else torch.float32
        grad_k, grad_v = grad_output.new_zeros(
            (2, token_count, kv_head_count, head_dim), dtype=accumulator_dtype
        )
        for tile, activations in zip(ctx.tiles, all_activations, strict=True):
            grad_tile = _gather_tile(grad_output, tile.queries)
            _accumulate_tile(
                grad_v, tile.keys, multiply_matrices(activations.apply_dropout().mT, grad_tile)
            )
            grad_scores = multiply_matrices(grad_tile, activations.v.mT)
            if activations.dropout_mask is not None:
                grad_scores *= activations.dropout_mask
            grad_scores = torch._softmax_backward_data(
                grad_scores, activations.probabilities, -1, grad_output.dtype
            )
            if activations.softcap_derivative is not None:
                grad_scores *= activations.softcap_derivative
            _accumulate_tile(grad_k, tile.keys, multiply_matrices(grad_scores.mT, activations.q))
            _scatter_tile(grad_q, tile.queries, multiply_matrices(grad_scores, activations.k))
        return None, None, grad_q.flatten(1, 2), grad_k, grad_v


def find_sequence_offsets(ends: np.ndarray) -> np.ndarray | None:
    """Each sequence's first token index, then the token count. None if a prefix is shared."""
    offsets = np.r_[0, np.unique(ends)]
    return offsets if np.array_equal(ends, offsets[1:].repeat(np.diff(offsets))) else None
