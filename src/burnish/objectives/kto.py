"""KTO, for answers that are labeled desirable or undesirable (Ethayarajh et al., 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from burnish.data.sample import Sample, concatenate_sequences
from burnish.objectives.answers import Answers, add_reference_logprobs
from burnish.objectives.base import Objective, Scorers


@dataclass(frozen=True)
class KTOObjective(Objective):
    beta: float
    desirable_weight: float = 1
    undesirable_weight: float = 1
    max_length: int | None = None  # Of a prompt with another sample's answer.

    uses_dropout = False
    statistic_count = 5

    def annotate_samples(self, samples: Sequence[Sample], scorers: Scorers) -> Sequence[Sample]:
        kl = np.array(self._estimate_kl(samples, scorers))
        samples = [replace(sample, fields={"kl": kl}) for sample in samples]
        return add_reference_logprobs(samples, scorers.reference)

    def _estimate_kl(self, samples: Sequence[Sample], scorers: Scorers) -> float:
        """The mean log-ratio of each prompt with the previous sample's answers, at least 0."""
        if len(samples) < 2:
            return 0.0
        mismatched = [self._swap_answers(x, samples[index - 1]) for index, x in enumerate(samples)]
        policy, reference = (np.concatenate(score(mismatched)) for score in scorers)
        return max(float((policy - reference).mean()), 0.0)

    def _swap_answers(self, sample: Sample, other: Sample) -> Sample:
        prompt = sample.sequences[0].slice_tokens(0, sample.sequences[0].prompt_length)
        answers = [other.get_answer(flag)[0] for flag in dict.fromkeys(other.is_chosen)]
        sequences = (
            concatenate_sequences(prompt, answer.slice_tokens(answer.prompt_length, None))
            for answer in answers
        )
        return Sample(tuple(sequence.slice_tokens(0, self.max_length) for sequence in sequences))

    def compute_normalizer(self, samples: Sequence[Sample]) -> float:
        return sum(sample.weight * len(set(sample.is_chosen)) for sample in samples)

    def compute_losses(self, samples: Sequence[Sample], logprobs: Tensor) -> Tensor:
        answers = Answers(samples, logprobs)
        weights = answers.get_weights()[:, None] * (answers.count_tokens() > 0)
        kl = answers.create_tensor([[sample.fields["kl"]] for sample in samples])
        rewards = self.beta * answers.compute_log_ratios()
        desirable, undesirable = (rewards - self.beta * kl).unbind(1)
        losses = weights[:, 0] * self.desirable_weight * torch.sigmoid(-desirable)
        losses = losses + weights[:, 1] * self.undesirable_weight * torch.sigmoid(undesirable)
        kl_terms = kl * weights.sum(1, keepdim=True)
        return torch.cat([losses[:, None], weights * rewards, weights, kl_terms], 1)

    def compute_metrics(self, statistics: Sequence[float]) -> dict[str, float]:
        """A label that no answer has counts as a reward of 0."""
        reward_sums, weights, kl = statistics[:2], statistics[2:4], statistics[4]
        desirable, undesirable = (
            total / weight if weight else 0.0
            for total, weight in zip(reward_sums, weights, strict=True)
        )
        return {"reward_margin": desirable - undesirable, "kl": kl}
