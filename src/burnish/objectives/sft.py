"""Supervised fine-tuning and pretraining: the mean cross-entropy of the trained tokens."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from burnish.data.sample import Sample, get_sequences
from burnish.objectives.base import Objective, sum_segments


class SFTObjective(Objective):
    def compute_normalizer(self, samples: Sequence[Sample]) -> float:
        return sum(x.weight * x.trained_token_count for x in get_sequences(samples))

    def get_token_weights(self, samples: Sequence[Sample]) -> np.ndarray | float:
        sequences = get_sequences(samples)
        if all(sequence.weight == 1 for sequence in sequences):
            return 1.0
        weights = np.array([sequence.weight for sequence in sequences], np.float32)
        return weights.repeat([sequence.trained_token_count for sequence in sequences])

    def compute_losses(self, samples: Sequence[Sample], logprobs: Tensor) -> Tensor:
        return -sum_segments(logprobs, [sample.trained_token_count for sample in samples])[:, None]
