"""Detect a sustained increase in the training loss."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

_WINDOW_STEPS = 20
_CONFIRMATION_STEPS = 3


@dataclass(frozen=True)
class Divergence:
    step: int  # The first step whose loss was above the limit.
    baseline: float
    peak: float

    def __str__(self) -> str:
        return f"from step {self.step:,}, the loss rose from {self.baseline:.3g} to {self.peak:.3g}"


def get_loss_margin(baseline: float) -> float:
    """Return how far a loss may exceed `baseline` before it counts as high."""
    return max(2, baseline / 2)


class DivergenceDetector:
    """The baseline is the lowest mean loss over a window. Noisy losses widen the margin."""

    def __init__(self) -> None:
        self.divergence: Divergence | None = None  # None again once the loss has recovered.
        self._window: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._baseline = self._margin = math.inf
        self._high_steps: list[int] = []  # Consecutive, and not yet confirmed.
        self._recovered_count = 0

    @property
    def is_loss_high(self) -> bool:
        return bool(self.divergence or self._high_steps)

    def add_loss(self, step: int, loss: float | None) -> None:
        if loss is None or not math.isfinite(loss):
            return
        is_window_full = len(self._window) == _WINDOW_STEPS
        self._window.append(loss)
        limit = self._baseline + self._margin
        if self.divergence:
            self._track_recovery(self.divergence, loss)
        elif loss > limit:
            self._high_steps.append(step)
            if len(self._high_steps) == _CONFIRMATION_STEPS or loss > limit + 10:
                peak = max([*self._window][-len(self._high_steps) :])
                self.divergence = Divergence(self._high_steps[0], self._baseline, peak)
                self._high_steps, self._recovered_count = [], 0
        else:
            self._high_steps = []
            mean = sum(self._window) / len(self._window)
            if mean < self._baseline or not is_window_full:
                changes = (abs(before - after) for before, after in pairwise(self._window))
                noise = sum(changes) / len(self._window)
                self._baseline, self._margin = mean, max(get_loss_margin(mean), 4 * noise)

    def _track_recovery(self, divergence: Divergence, loss: float) -> None:
        is_recovered = loss <= self._baseline + self._margin / 2
        self._recovered_count = self._recovered_count + 1 if is_recovered else 0
        self.divergence = None
        if self._recovered_count < _CONFIRMATION_STEPS:
            peak = max(divergence.peak, loss)
            self.divergence = Divergence(divergence.step, divergence.baseline, peak)
