"""The log-probabilities of preference data's answers, as [samples, 2]: chosen, then rejected."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.sample import Sample, get_sequences
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.indexing import add_rows
from burnish.objectives.base import ScoreFunction, sum_segments


def add_reference_logprobs(samples: Sequence[Sample], score: ScoreFunction) -> list[Sample]:
    return [
        replace(sample, fields={**sample.fields, "reference_logprobs": logprobs})
        for sample, logprobs in zip(samples, score(samples), strict=True)
    ]


@dataclass(frozen=True)
class Answers:
    samples: Sequence[Sample]
    token_logprobs: Tensor

    def create_tensor(self, values: Any) -> Tensor:
        return copy_to_device(np.asarray(values, np.float32), self.token_logprobs.device)

    def get_weights(self) -> Tensor:
        """[samples]: the rows' loss weights."""
        return self.create_tensor([sample.weight for sample in self.samples])

    def count_tokens(self) -> Tensor:
        """0 for an answer that the sample lacks."""
        return self._sum_by_answer(self.create_tensor(self._get_sequence_lengths()))

    def compute_mean_logprobs(self) -> Tensor:
        return self._sum_by_answer(self._sum_by_sequence()) / self.count_tokens()

    def compute_log_ratios(self) -> Tensor:
        """log(policy / reference), for samples from `add_reference_logprobs`."""
        reference = np.concatenate([sample.fields["reference_logprobs"] for sample in self.samples])
        return self._sum_by_answer(self._sum_by_sequence() - self.create_tensor(reference))

    def _get_sequence_lengths(self) -> list[int]:
        return [sequence.trained_token_count for sequence in get_sequences(self.samples)]

    def _sum_by_sequence(self) -> Tensor:
        return sum_segments(self.token_logprobs, self._get_sequence_lengths())

    def _sum_by_answer(self, sequence_values: Tensor) -> Tensor:
        indices = [
            2 * index + (0 if is_chosen else 1)
            for index, sample in enumerate(self.samples)
            for is_chosen in sample.is_chosen
        ]
        sums = sequence_values.new_zeros(2 * len(self.samples))
        add_rows(sums, copy_to_device(torch.tensor(indices), sums.device), sequence_values)
        return sums.view(-1, 2)
