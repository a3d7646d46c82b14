"""An objective together with the other models that it needs: a reference, or a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from burnish.data.sample import Sample
from burnish.inference.scoring import InitialWeights, ScoreCache, score_sequences
from burnish.model.runner import ModelRunner
from burnish.objectives.base import Objective, Scorers
from burnish.parallel.strategy import ParallelStrategy
from burnish.planning.job import PlannedJob


@dataclass(frozen=True)
class Criterion:
    objective: Objective
    training_scorers: Scorers
    eval_scorers: Scorers
    teacher: ModelRunner | None = None


def create_criterion(
    objective: Objective,
    job: PlannedJob,
    strategy: ParallelStrategy,
    frozen_runner: ModelRunner | None,
) -> Criterion:
    """Call it while `strategy` has the weights from before training."""
    is_distilling = job.inputs.is_distilling
    reference_strategy = None
    if frozen_runner and not is_distilling:
        reference_strategy = ParallelStrategy(frozen_runner, strategy.plan, strategy.dist_context)
    use_initial_weights = strategy.runner.disable_adapters
    if job.inputs.reference_source == "initial weights":
        use_initial_weights = InitialWeights(strategy).use_weights

    def score_reference(is_training: bool, samples: Sequence[Sample]) -> list[np.ndarray]:
        if reference_strategy:
            reference_strategy.plan = strategy.plan  # Running out of memory changes it.
            return score_sequences(reference_strategy, is_training, samples)
        with use_initial_weights():
            return score_sequences(strategy, is_training, samples)

    score_policy = partial(score_sequences, strategy)
    training_scorers = Scorers(partial(score_policy, True), partial(score_reference, True))
    eval_cache = ScoreCache(partial(score_reference, False))
    if job.inputs.reference_source == "stored scores":
        eval_cache = ScoreCache(training_scorers.policy)
        training_scorers = training_scorers._replace(reference=eval_cache)
    eval_scorers = Scorers(partial(score_policy, False), eval_cache)
    teacher = frozen_runner if is_distilling else None
    return Criterion(objective, training_scorers, eval_scorers, teacher)
