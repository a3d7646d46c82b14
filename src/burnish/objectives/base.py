"""The interface of an objective, and the reductions that objectives share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from burnish.data.sample import Sample
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.indexing import add_rows

# Returns, for each sample, the log-probability of each of its sequences. All ranks call it.
ScoreFunction = Callable[[Sequence[Sample]], list[np.ndarray]]


class Scorers(NamedTuple):
    policy: ScoreFunction  # The model that is being trained.
    reference: ScoreFunction


class Objective(ABC):
    """A step's loss is the sum of its samples' losses, divided by the step's normalizer.

    So it does not depend on how the samples are divided among micro-batches and ranks.
    """

    uses_dropout = True
    statistic_count = 0

    def annotate_samples(self, samples: Sequence[Sample], scorers: Scorers) -> Sequence[Sample]:
        """Return a whole step's `samples` with the `fields` that `compute_losses` reads."""
        return samples

    @abstractmethod
    def compute_normalizer(self, samples: Sequence[Sample]) -> float:
        """A sum over `samples`, such as their number or that of their trained tokens."""

    def get_token_weights(self, samples: Sequence[Sample]) -> np.ndarray | float | None:
        """None, unless the loss is minus a weighted sum of the log-probabilities.

        With weights, the output head computes its gradient in the forward pass.
        """
        return None

    @abstractmethod
    def compute_losses(self, samples: Sequence[Sample], logprobs: Tensor) -> Tensor:
        """From the log-probabilities of all trained tokens, to [samples, 1 + statistic_count].

        The first column is the loss. The others are summed and normalized like it, for
        `compute_metrics`. If `get_token_weights` returns weights, `logprobs` include them.
        """

    def compute_metrics(self, statistics: Sequence[float]) -> dict[str, float]:
        """The values to log beside the loss."""
        return {}


def sum_segments(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """The sum of each consecutive segment of `values`, in a deterministic order."""
    sums = values.new_zeros(len(lengths))
    add_rows(sums, copy_to_device(np.arange(len(lengths)).repeat(lengths), values.device), values)
    return sums
