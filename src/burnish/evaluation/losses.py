"""Compute a model's loss on evaluation data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from burnish.data.sample import Sample, get_sequences
from burnish.data.sampler import SampleReference
from burnish.inference.criterion import Criterion
from burnish.objectives.base import Objective
from burnish.parallel.strategy import ParallelStrategy

_POSITION_BIN_EDGES = np.array([0, *(2**power for power in range(8, 31))])
_BATCH_SIZE = 512  # KTO's KL term is estimated for each batch, so no setting may change this.


@dataclass(frozen=True)
class EvaluationResult:
    loss: float  # The objective's, with all samples as one step.
    metrics: dict[str, float]
    trained_token_count: int
    loss_by_position: dict[str, float]  # Of each token: its cross-entropy, or the teacher's KL.


def iterate_eval_batches(references: Iterable[SampleReference]) -> Iterator[list[SampleReference]]:
    remaining_references = iter(references)
    while batch := list(islice(remaining_references, _BATCH_SIZE)):
        yield batch


def compute_eval_loss(
    strategy: ParallelStrategy,
    criterion: Criterion,
    references: Iterable[SampleReference],
    on_sample_losses: Callable[[list[tuple[SampleReference, float]]], object],
) -> EvaluationResult:
    """Calls `on_sample_losses` after each batch, with the normalized loss of each sample."""
    edges, objective = _POSITION_BIN_EDGES, criterion.objective
    loss_sums, weight_sums = np.zeros((2, len(edges)))
    totals, total_normalizer, token_count = np.zeros(1 + objective.statistic_count), 0.0, 0
    for batch in iterate_eval_batches(references):
        samples: Sequence[Sample] = [store[index] for store, index in batch]
        samples = objective.annotate_samples(samples, criterion.eval_scorers)
        logprobs = np.concatenate(strategy.score_samples(samples, criterion.teacher))
        terms = _compute_terms(objective, samples, logprobs)
        normalizers = np.array([objective.compute_normalizer([sample]) for sample in samples])
        totals += terms.sum(0, np.float64)
        total_normalizer += normalizers.sum()
        token_count += len(logprobs)
        on_sample_losses([*zip(batch, (terms[:, 0] / normalizers).tolist(), strict=True)])

        sequences = get_sequences(samples)
        positions = np.concatenate([np.flatnonzero(sequence.loss_mask) for sequence in sequences])
        bin_indices = np.searchsorted(edges, positions, "right") - 1
        weights = np.concatenate([np.full(x.trained_token_count, x.weight) for x in sequences])
        loss_sums -= np.bincount(bin_indices, weights * logprobs, len(edges))
        weight_sums += np.bincount(bin_indices, weights, len(edges))
    loss_by_position = {
        f"{edges[index]}-{edges[index + 1]}": float(loss_sums[index] / weight_sums[index])
        for index in np.flatnonzero(weight_sums * np.isfinite(loss_sums))
    }
    loss, *statistics = (totals / total_normalizer).tolist()
    metrics = objective.compute_metrics(statistics)
    return EvaluationResult(loss, metrics, token_count, loss_by_position)


def _compute_terms(
    objective: Objective, samples: Sequence[Sample], logprobs: np.ndarray
) -> np.ndarray:
    if (token_weights := objective.get_token_weights(samples)) is not None:
        logprobs = logprobs.astype(np.float64) * token_weights
    return objective.compute_losses(samples, torch.from_numpy(logprobs)).numpy()
