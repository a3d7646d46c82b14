"""Score all of a run's data before its first step, so that no reference model has to be kept."""

from collections.abc import Sequence

import numpy as np

from burnish.data.dataset import PreparedDataset
from burnish.data.sample import Sample
from burnish.data.sampler import BatchSampler
from burnish.evaluation.losses import iterate_eval_batches
from burnish.inference.scoring import ScoreCache
from burnish.objectives.base import Objective, Scorers
from burnish.parallel.strategy import ParallelStrategy, StepOutOfMemoryError
from burnish.run.checkpoint import Checkpoint
from burnish.run.directory import Run
from burnish.utils import files, terminal

_SCORES_PATH = "notes/reference.npz"


def fill_score_cache(
    cache: ScoreCache,
    objective: Objective,
    dataset: PreparedDataset,
    strategy: ParallelStrategy,
    checkpoint: Checkpoint | None,
) -> None:
    """Score what the run of `checkpoint` has not, with `strategy`'s weights from before training.

    The batches are those of training, so the first step's log-ratios are exactly 0.
    """
    cache.scores = strategy.dist_context.run_on_main_rank(lambda: _read_scores(checkpoint))

    def score_batch(samples: Sequence[Sample], step: int) -> None:
        while True:
            try:
                objective.annotate_samples(samples, Scorers(cache, cache))
                return
            except StepOutOfMemoryError:
                strategy.reduce_micro_batch_size(step)

    batches = dataset.iterate_batches(BatchSampler(dataset.recipe, dataset.loaders))
    step_count = dataset.step_count or 0
    with terminal.show_progress(
        terminal.stderr_console, step_count + 1, log_interval_seconds=10
    ) as update_progress:
        for step, references in enumerate(batches, 1):
            score_batch([store[index] for store, index in references], step)
            update_progress(step, f"Reference scores: step {step:,} of {step_count:,}")
        for references in iterate_eval_batches(dataset.iterate_eval_references()):
            score_batch([store[index] for store, index in references], step_count)
    cache.score = None


def _read_scores(checkpoint: Checkpoint | None) -> dict[int, float]:
    if not (path := checkpoint and Run(checkpoint.path.parent.parent).find_path(_SCORES_PATH)):
        return {}
    with np.load(path) as arrays:
        return dict(zip(arrays["hashes"].tolist(), arrays["scores"].tolist(), strict=True))


def write_scores(cache: ScoreCache, run: Run) -> None:
    hashes = np.fromiter(cache.scores, np.int64)
    scores = np.fromiter(cache.scores.values(), np.float32)
    with files.write_atomically(run.path / _SCORES_PATH) as path, path.open("wb") as file:
        np.savez(file, hashes=hashes, scores=scores)
