"""Cross-entropy in two passes over the logits, which are overwritten with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE, WARP_COUNT = 16384, 32


@triton.jit
def _load_scores(row, columns, vocabulary_size, SOFTCAP: tl.constexpr):
    """The scores in `columns`, and their derivative by the logits."""
    in_bounds = columns < vocabulary_size
    scores, derivative = tl.load(row + columns, in_bounds, other=0.0).to(tl.float32), 1.0
    if SOFTCAP > 0:
        tanh = 2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1
        scores, derivative = tanh * SOFTCAP, 1 - tanh * tanh
    return tl.where(in_bounds, scores, float("-inf")), derivative


@triton.jit
def _cross_entropy_kernel(
    logits, targets, scales, losses, vocabulary_size, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, target = logits + index * vocabulary_size, tl.load(targets + index).to(tl.int32)
    target_score, _ = _load_scores(row, target, vocabulary_size, SOFTCAP)
    row_max, row_sum = target_score, 0.0
    block_count = tl.cdiv(vocabulary_size, BLOCK)
    for block in range(block_count):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        scores, _derivative = _load_scores(row, columns, vocabulary_size, SOFTCAP)
        new_max = tl.maximum(row_max, tl.max(scores))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(scores - new_max))
        row_max = new_max
    log_sum, scale = tl.log(row_sum), tl.load(scales + index)
    tl.store(losses + index, row_max - target_score + log_sum)
    tl.debug_barrier()  # Every thread has read the target's logit before it is overwritten.
    for block in range(block_count):  # In reverse: the last blocks are still in the L2 cache.
        columns = (block_count - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        scores, derivative = _load_scores(row, columns, vocabulary_size, SOFTCAP)
        gradient = tl.exp(scores - row_max - log_sum) - (columns == target).to(tl.float32)
        tl.store(row + columns, gradient * derivative * scale, columns < vocabulary_size)


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, scale: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """As `fused.compute_cross_entropy`, for contiguous arguments and a `scale` for each row."""
    losses = torch.empty_like(scale, dtype=torch.float32)
    _cross_entropy_kernel[len(logits),](
        logits,
        targets,
        scale,
        losses,
        logits.shape[1],
        SOFTCAP=float(softcap or 0),
        BLOCK=BLOCK_SIZE,
        num_warps=WARP_COUNT,
    )
    return losses, logits
