"""Run a distillation teacher on a student's micro-batch."""

from collections.abc import Sequence

import torch

from burnish.data.sample import Sample
from burnish.kernels.portable.kl_divergence import SoftTargets
from burnish.model.runner import ModelRunner


@torch.no_grad()
def compute_soft_targets(
    teacher: ModelRunner, samples: Sequence[Sample], max_tokens: int
) -> SoftTargets:
    """The teacher splits `samples` again, since it may pad them or share no prefixes."""
    hidden_by_sample: dict[Sample, torch.Tensor] = {}
    for batch in teacher.split_batch(samples, max_tokens):
        hidden = teacher.compute_head_inputs(batch)
        parts = hidden.split([sample.trained_token_count for sample in batch])
        hidden_by_sample |= zip(batch, parts, strict=True)
    hidden = torch.cat([hidden_by_sample[sample] for sample in samples])
    return SoftTargets(hidden, teacher.compute_logits)
