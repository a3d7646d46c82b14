"""The KL divergence from a teacher's next-token distribution, and its gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.kernels.portable.linear import split_rows


@dataclass(frozen=True)
class SoftTargets:
    """A teacher's output before its head, from which logits are computed a chunk at a time."""

    hidden: Tensor  # [trained tokens, teacher's hidden size]
    compute_logits: Callable[[Tensor], Tensor]


def compute_kl_divergence(
    logits: Tensor, teacher_logits: Tensor, scale: Tensor, softcap: float | None
) -> Tensor:
    """Return each row's KL(teacher, student) as [rows, 1].

    `logits` are overwritten with the gradient of `(scale * result).sum()`. The two heads may be
    padded to different widths: the columns that only the teacher has are no tokens.
    """
    width, losses = min(logits.shape[1], teacher_logits.shape[1]), []
    for rows, teacher_rows, row_scale in split_rows(logits, teacher_logits, scale, row_multiple=4):
        scores = rows.float()
        if softcap:
            tanh_scores = torch.tanh(scores / softcap)
            scores, row_scale = tanh_scores * softcap, row_scale * (1 - tanh_scores**2)
        logprobs = scores.log_softmax(1)
        teacher_logprobs = teacher_rows[:, :width].log_softmax(1, torch.float32).clamp_(min=-80)
        teacher_probabilities = teacher_logprobs.exp()
        log_ratios = teacher_logprobs.sub_(logprobs[:, :width])
        losses.append(log_ratios.mul_(teacher_probabilities).sum(1, keepdim=True))
        grad_scores = logprobs.exp_()
        grad_scores[:, :width] -= teacher_probabilities
        torch.mul(grad_scores, row_scale, out=rows)
    return torch.cat(losses)
