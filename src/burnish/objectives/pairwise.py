"""The objectives that compare a chosen and a rejected answer: DPO, ORPO and SimPO."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.data.sample import Sample
from burnish.objectives.answers import Answers, add_reference_logprobs
from burnish.objectives.base import Objective, Scorers

_MAX_TIED_MARGIN = 1e-4  # Smaller margins may be rounding errors, as all are in the first step.


@dataclass(frozen=True)
class PairwiseObjective(Objective):
    beta: float

    uses_dropout = False
    statistic_count = 2

    @abstractmethod
    def compute_pair_losses(self, answers: Answers) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and its chosen answer's reward minus its rejected answer's."""

    def compute_normalizer(self, samples: Sequence[Sample]) -> float:
        return sum(sample.weight for sample in samples)

    def compute_losses(self, samples: Sequence[Sample], logprobs: Tensor) -> Tensor:
        answers = Answers(samples, logprobs)
        losses, margins = self.compute_pair_losses(answers)
        columns = [losses, (margins > _MAX_TIED_MARGIN).float(), margins]
        return torch.stack(columns, 1) * answers.get_weights()[:, None]

    def compute_metrics(self, statistics: Sequence[float]) -> dict[str, float]:
        accuracy, margin = statistics
        return {"reward_accuracy": round(accuracy, 6), "reward_margin": margin}


class DPOObjective(PairwiseObjective):
    """Rafailov et al., 2023, "Direct Preference Optimization", equation 7."""

    def annotate_samples(self, samples: Sequence[Sample], scorers: Scorers) -> Sequence[Sample]:
        return add_reference_logprobs(samples, scorers.reference)

    def compute_pair_losses(self, answers: Answers) -> tuple[Tensor, Tensor]:
        chosen, rejected = answers.compute_log_ratios().unbind(1)
        margins = self.beta * (chosen - rejected)
        return -logsigmoid(margins), margins


class ORPOObjective(PairwiseObjective):
    """Hong et al., 2024, "ORPO", equations 6 and 7. `beta` is their lambda."""

    def compute_pair_losses(self, answers: Answers) -> tuple[Tensor, Tensor]:
        logprobs = answers.compute_mean_logprobs()
        # A probability that rounds to 1 would have infinite odds.
        log_odds = logprobs - (-logprobs.clamp(max=-1e-7).expm1()).log()
        chosen, rejected = logprobs.unbind(1)
        losses = -chosen - self.beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return losses, self.beta * (chosen - rejected)


@dataclass(frozen=True)
class SimPOObjective(PairwiseObjective):
    """Meng et al., 2024, "SimPO", equation 6."""

    gamma: float

    def compute_pair_losses(self, answers: Answers) -> tuple[Tensor, Tensor]:
        chosen, rejected = answers.compute_mean_logprobs().unbind(1)
        margins = self.beta * (chosen - rejected)
        return -logsigmoid(margins - self.gamma), margins
