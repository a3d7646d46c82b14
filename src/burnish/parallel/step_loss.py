"""An objective's loss for one micro-batch, as its term of the whole step's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from burnish.data.sample import Sample, TokenSequence, create_samples
from burnish.kernels.device import copy_to_device
from burnish.model.runner import ModelOutput, ModelRunner
from burnish.objectives.base import Objective

# For a rank that has no samples, but must take part in the collectives. Its loss is zero.
PADDING_BATCH = create_samples([TokenSequence(np.zeros(2, np.int32), np.array([False, True]))])


@dataclass(frozen=True)
class StepLoss:
    objective: Objective
    scale: Tensor  # The loss scale divided by the step's normalizer.
    teacher: ModelRunner | None = None

    def get_token_weights(self, samples: Sequence[Sample]) -> Tensor | None:
        """The argument of `ModelRunner.compute_logprobs`."""
        weights = 0.0 if samples is PADDING_BATCH else self.objective.get_token_weights(samples)
        if isinstance(weights, np.ndarray):
            return self.scale * copy_to_device(weights, self.scale.device)
        return None if weights is None else self.scale * weights

    def compute_losses(
        self, samples: Sequence[Sample], output: ModelOutput, token_weights: Tensor | None
    ) -> Tensor:
        """As the objective's, but scaled. `output` was computed with `token_weights`."""
        if samples is PADDING_BATCH:
            return -output.logprobs[:, None]
        losses = self.objective.compute_losses(samples, output.logprobs)
        if token_weights is None:
            losses = self.scale * losses
        if output.router_loss is None:
            return losses
        terms = np.zeros(losses.shape, np.float32)
        terms[:, 0] = [self.objective.compute_normalizer([sample]) for sample in samples]
        return losses + self.scale * output.router_loss * copy_to_device(terms, losses.device)
