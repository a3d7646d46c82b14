"""Log-probabilities of target tokens, in chunks, so that the full logits never exist.

Both public functions take optional `token_weights`, one number or one for each row. The result is
then the weighted log-probabilities, and the loss must be minus their sum: the gradients are
computed in the forward pass, while each chunk's logits exist. Without weights, the loss can be any
function of the result.

The targets are token IDs, or a teacher's `SoftTargets`. With those, each result is minus the
token's KL(teacher, student), which is what a log-probability is for a one-hot teacher.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from burnish.kernels.cpu import shifted_softmax
from burnish.kernels.portable.fused import compute_cross_entropy
from burnish.kernels.portable.kl_divergence import SoftTargets, compute_kl_divergence
from burnish.kernels.portable.linear import (
    ROW_MULTIPLE,
    PreparedWeight,
    accumulate_matmul,
    multiply_matrices,
    round_up,
    split_rows,
)


@dataclass(frozen=True)
class HeadWeights:
    working_copy: PreparedWeight  # [vocabulary, hidden]
    parameter: Tensor  # It gets the gradient: of the whole weight, or of its `trained_rows`.
    trained_rows: Tensor | None
    softcap: float | None
    compute_cross_entropy: Callable[..., tuple[Tensor, Tensor]]
    accumulates_in_matmul: bool = False
    # If set, the targets are a teacher's hidden states instead of token IDs.
    compute_teacher_logits: Callable[[Tensor], Tensor] | None = None


def materializes_logits(dtype: torch.dtype, device: torch.device, softcap: float | None) -> bool:
    return bool(softcap) or not shifted_softmax.is_supported(dtype, device)


def get_chunk_row_count(vocabulary_size: int, device: torch.device, is_trained: bool) -> int:
    # Each chunk costs two passes over the weight, and one over its gradient if it is trained.
    logit_count = 2**28 if device.type == "cuda" else 2**25 if is_trained else 2**24
    return max(256, logit_count // vocabulary_size // ROW_MULTIPLE * ROW_MULTIPLE)


def compute_head_logprobs(
    hidden: Tensor,
    head: HeadWeights,
    targets: Tensor | SoftTargets,
    token_weights: Tensor | None = None,
) -> Tensor:
    """From `hidden` [rows, hidden] and `targets` [rows], to [rows].

    The gradient of the head's parameter is added to its `.grad` directly.
    """
    row_count, is_weighted = len(hidden), token_weights is not None
    weights = hidden.new_ones((), dtype=torch.float32) if token_weights is None else token_weights
    if isinstance(targets, SoftTargets):
        head, targets = replace(head, compute_teacher_logits=targets.compute_logits), targets.hidden
    else:
        targets = targets[:, None]
    columns = hidden, targets, weights.expand(row_count)[:, None]
    hidden, targets, weights = (
        functional.pad(x, (0, 0, 0, -row_count % ROW_MULTIPLE)) for x in columns
    )
    if torch.is_grad_enabled():
        logprobs = _HeadLogprobs.apply(hidden, targets, weights, head, is_weighted)
    else:
        logprobs = _run_head(head, hidden, targets, weights, needs_gradient=False)[0]
    return logprobs[:row_count].clone()  # FSDP warns about an output that is a view.


class _HeadLogprobs(torch.autograd.Function):
    """Without token weights, a frozen head scales its saved rows by the incoming gradient.

    A trained head's gradient is a sum over the rows, so it computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor,
        head: HeadWeights,
        is_weighted: bool,
    ) -> Tensor:
        ctx.head, ctx.is_weighted = head, is_weighted
        ctx.recomputes = head.parameter.requires_grad and not is_weighted
        logprobs, grad_hidden = _run_head(head, hidden, targets, weights, not ctx.recomputes)
        ctx.save_for_backward(*((hidden, targets) if ctx.recomputes else (grad_hidden,)))
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recomputes:
            hidden, targets = ctx.saved_tensors
            grad_hidden = _run_head(ctx.head, hidden, targets, -grad_logprobs[:, None], True)[1]
        elif ctx.is_weighted:
            (grad_hidden,) = ctx.saved_tensors
        else:
            grad_hidden = _scale_rows(ctx.saved_tensors[0], -grad_logprobs[:, None])
        return grad_hidden, None, None, None, None


def _run_head(
    head: HeadWeights, hidden: Tensor, targets: Tensor, weights: Tensor, needs_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The weighted log-probabilities, and the gradient of minus their sum for `hidden`."""
    if needs_gradient and head.parameter.requires_grad and head.parameter.grad is None:
        head.parameter.grad = torch.zeros_like(head.parameter)
    grad_weight = head.parameter.grad
    is_fully_trained = grad_weight is not None and head.trained_rows is None
    max_rows = get_chunk_row_count(len(head.working_copy.weight), hidden.device, is_fully_trained)
    chunk_count = -(-len(hidden) // max_rows)
    chunk_rows = round_up(-(-len(hidden) // chunk_count), ROW_MULTIPLE)
    losses, grad_hidden = [], []
    chunks = zip(*(x.split(chunk_rows) for x in (hidden, targets, weights)), strict=True)
    for chunk, chunk_targets, chunk_weights in chunks:
        loss, grad_logits, row_scales = _compute_chunk_losses(
            head, chunk, chunk_targets, chunk_weights, needs_gradient
        )
        losses.append(loss)
        if needs_gradient:
            grad_hidden.append(_scale_rows(head.working_copy.backward(grad_logits), row_scales))
        if needs_gradient and grad_weight is not None:
            rows = slice(None) if is_fully_trained else head.trained_rows
            accumulate = accumulate_matmul if head.accumulates_in_matmul else _accumulate_in_slices
            accumulate(grad_weight, grad_logits.T[rows], _scale_rows(chunk, row_scales))
        del grad_logits  # Before the next chunk's logits are allocated.
    logprobs = -(torch.cat(losses) * weights).flatten()
    return logprobs, torch.cat(grad_hidden) if needs_gradient else None


def _compute_chunk_losses(
    head: HeadWeights, hidden: Tensor, targets: Tensor, weights: Tensor, needs_gradient: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The cross-entropies, and the logits' gradient as a matrix times optional row scales."""
    if head.compute_teacher_logits:
        logits = head.working_copy.forward(hidden)
        teacher_logits = head.compute_teacher_logits(targets)
        return compute_kl_divergence(logits, teacher_logits, weights, head.softcap), logits, None
    if not materializes_logits(hidden.dtype, hidden.device, head.softcap):
        losses, numerator, divisor = shifted_softmax.compute_cross_entropy(
            head.working_copy.weight, hidden, targets
        )
        return losses, numerator, weights / divisor
    logits = head.working_copy.forward(hidden)
    if needs_gradient or head.softcap or not logits.is_cpu:
        arguments = logits, targets.clone(), weights.clone(), head.softcap
        return *head.compute_cross_entropy(*arguments), None
    slices = split_rows(logits, targets, row_multiple=8)
    logprobs = [rows.log_softmax(1, torch.float32).gather(1, ids) for rows, ids in slices]
    return -torch.cat(logprobs), logits, None


def _scale_rows(matrix: Tensor, row_scales: Tensor | None) -> Tensor:
    return matrix if row_scales is None else (matrix * row_scales).to(matrix.dtype)


def _accumulate_in_slices(total: Tensor, left: Tensor, right: Tensor) -> None:
    for total_rows, left_rows in split_rows(total, left):
        total_rows += multiply_matrices(left_rows, right)


def gather_logprobs(
    logits: Tensor, targets: Tensor | SoftTargets, token_weights: Tensor | None = None
) -> Tensor:
    """As `compute_head_logprobs`, from `logits` [rows, vocabulary], which are overwritten."""
    weights = logits.new_ones((), dtype=torch.float32) if token_weights is None else token_weights
    weights = weights.expand(len(logits))[:, None]
    return _GatherLogprobs.apply(logits, targets, weights, token_weights is not None)


class _GatherLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor | SoftTargets, weights: Tensor, is_weighted: bool
    ) -> Tensor:
        losses = []
        if isinstance(targets, SoftTargets):
            row_count = get_chunk_row_count(logits.shape[1], logits.device, is_trained=False)
            chunks = (x.split(row_count) for x in (logits, targets.hidden, weights))
            for rows, hidden, row_weights in zip(*chunks, strict=True):
                teacher_logits = targets.compute_logits(hidden)
                losses.append(compute_kl_divergence(rows, teacher_logits, row_weights, None))
        else:
            for rows, ids, row_weights in split_rows(
                logits, targets[:, None], weights, row_multiple=8
            ):
                loss, rows[:] = compute_cross_entropy(rows, ids, row_weights, None)
                losses.append(loss)
        ctx.is_weighted = is_weighted
        ctx.save_for_backward(logits)
        return -(torch.cat(losses) * weights).flatten()

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_logits,) = ctx.saved_tensors
        if not ctx.is_weighted:
            grad_logits.mul_(-grad_logprobs[:, None])
        return grad_logits, None, None, None
