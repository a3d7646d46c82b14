"""The log-probabilities of whole sequences under the policy and the reference model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from burnish.data.sample import Sample, get_sequences
from burnish.data.store import hash_bytes
from burnish.model.projection import use_training_kernels
from burnish.objectives.base import ScoreFunction, sum_segments
from burnish.parallel.strategy import ParallelStrategy

_SWAP_ENTRY_COUNT = 2**24  # Bounds the temporary copy, unless one tensor is larger.


def score_sequences(
    strategy: ParallelStrategy, is_training: bool, samples: Sequence[Sample]
) -> list[np.ndarray]:
    """A `ScoreFunction` of `samples`. With `is_training`, it rounds as a training pass does."""
    with use_training_kernels(strategy.runner.projections) if is_training else nullcontext():
        logprobs = torch.from_numpy(np.concatenate(strategy.score_samples(samples)))
    sums = sum_segments(logprobs, [x.trained_token_count for x in get_sequences(samples)])
    return np.split(sums.numpy(), np.cumsum([len(sample.sequences) for sample in samples])[:-1])


class InitialWeights:
    """A copy of the trainable parameters from before training, which make the reference model.

    They are swapped into the policy, so the reference has its kernels, sharding and frozen weights.
    """

    def __init__(self, strategy: ParallelStrategy) -> None:
        self.runner = strategy.runner
        self.groups: list[list[torch.Tensor]] = []
        entry_count = _SWAP_ENTRY_COUNT
        for parameter in strategy.trainable_parameters.values():
            entry_count += parameter.numel()
            if entry_count > _SWAP_ENTRY_COUNT:
                self.groups.append([])
                entry_count = parameter.numel()
            self.groups[-1].append(parameter.detach())
        self.copies = [[tensor.clone() for tensor in group] for group in self.groups]

    @contextmanager
    def use_weights(self) -> Iterator[None]:
        largest_size = max((sum(x.numel() for x in group) for group in self.groups), default=0)
        # Allocated first, so that running out of memory cannot leave the weights half swapped.
        buffer = torch.empty(largest_size, device=self.runner.device)
        try:
            self._swap_weights(buffer)
            yield
        finally:
            self._swap_weights(buffer)

    def _swap_weights(self, buffer: torch.Tensor) -> None:
        for group, copies in zip(self.groups, self.copies, strict=True):
            sizes = [tensor.numel() for tensor in group]
            temporaries = [*map(torch.Tensor.view_as, buffer[: sum(sizes)].split(sizes), group)]
            torch._foreach_copy_(temporaries, group)
            torch._foreach_copy_(group, copies)
            torch._foreach_copy_(copies, temporaries)
        self.runner.refresh_weights()


class ScoreCache:
    """A `ScoreFunction` that scores each sequence once."""

    def __init__(self, score: ScoreFunction) -> None:
        self.score: ScoreFunction | None = score  # None once the model is no longer available.
        self.scores: dict[int, float] = {}  # By the hash of the sequence.

    def __call__(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        keys = {x: [hash_bytes(sequence.to_bytes()) for sequence in x.sequences] for x in samples}
        if missing := [x for x in samples if not all(key in self.scores for key in keys[x])]:
            assert self.score, "A sequence was not scored before training began."
            for sample, scores in zip(missing, self.score(missing), strict=True):
                for key, score in zip(keys[sample], scores.tolist(), strict=True):
                    self.scores.setdefault(key, score)
        return [np.array([self.scores[key] for key in keys[x]], np.float32) for x in samples]
