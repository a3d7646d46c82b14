"""Learning rate schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# Each maps the progress after warmup (0 to 1) to a factor: 1 is the peak lr, and 0 the minimum.
DECAY_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    # Warmup-stable-decay: constant, then linear decay over the last 20%.
    "wsd": lambda progress: min(1.0, (1 - progress) / 0.2),
}


@dataclass(frozen=True)
class LearningRateSchedule:
    decay_name: str
    peak_lr: float
    min_lr_fraction: float  # Relative to `peak_lr`.
    warmup_steps: int
    step_count: int | None

    def __call__(self, step: int) -> float:
        """`step` counts from 1. The last warmup step, or step 1 without warmup, has `peak_lr`."""
        peak_step = max(self.warmup_steps, 1)
        if step <= peak_step:
            return self.peak_lr * step / peak_step
        progress = 0.0
        if self.step_count:
            progress = min((step - peak_step) / max(self.step_count - peak_step, 1), 1)
        decay_factor = DECAY_FUNCTIONS[self.decay_name](progress)
        return self.peak_lr * (1 - (1 - self.min_lr_fraction) * (1 - decay_factor))
