"""A run's metrics as curves of a bounded size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BUCKET_COUNT = 500  # About one for each pixel of a plot's width.
REWARD_KEYS = "reward_accuracy", "eval_reward_accuracy", "reward_margin", "eval_reward_margin"


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def last_value(self) -> float | None:
        return float(self.values[-1]) if len(self) else None

    def downsample(self) -> "Curve":
        """Keep the endpoints and each bucket's minimum and maximum, which preserves spikes."""
        if len(self) <= 2 * BUCKET_COUNT:
            return self
        indices, start = {0, len(self) - 1}, 0
        for bucket in np.array_split(self.values, BUCKET_COUNT):
            indices |= {start + int(bucket.argmin()), start + int(bucket.argmax())}
            start += len(bucket)
        return Curve(self.steps[sorted(indices)], self.values[sorted(indices)])

    def smooth(self) -> "Curve":
        """A centered moving average, narrower at the start, where the loss falls fastest."""
        max_radius = max(2, len(self) // 100)
        centers = np.linspace(0, len(self) - 1, min(len(self), BUCKET_COUNT)).round().astype(int)
        radii = centers.clip(max_radius // 10, max_radius)
        means = [
            self.values[max(0, center - radius) : center + radius + 1].mean()
            for center, radius in zip(centers, radii, strict=True)
        ]
        return Curve(self.steps[centers], np.array(means))


@dataclass(frozen=True)
class MetricsHistory:
    curves: dict[str, Curve]  # Finite values only.
    skipped_steps: np.ndarray  # Their updates were not applied.
    failed_eval_steps: np.ndarray  # Their evaluation loss was not finite.
    step: int
    eval_loss: float | None  # The latest, finite or not.
    token_count: int
    seconds: float
    tokens_per_second: float | None


def build_history(lines: Sequence[Mapping[str, Any]]) -> MetricsHistory:
    def get_column(key: str) -> np.ndarray:
        return np.array([line.get(key) for line in lines], dtype=float)

    def create_curve(values: np.ndarray) -> Curve:
        is_finite = np.isfinite(values)
        return Curve(steps[is_finite], values[is_finite])

    steps, tokens, timestamps = (
        get_column("step").astype(int),
        get_column("tokens"),
        get_column("seconds"),
    )
    keys = "loss", "eval_loss", "lr", "grad_norm", "memory_gb", *REWARD_KEYS
    columns = {key: get_column(key) for key in keys}
    is_training = np.isfinite(tokens)
    eval_losses = columns["eval_loss"][~is_training]

    # A step is timed from the line before it, which excludes evaluations. The first line of a
    # process has no predecessor, and its time is dominated by startup.
    durations = np.diff(timestamps, prepend=np.inf)
    is_timed = is_training & (durations >= 0)
    is_timed[1:] &= steps[:-1] != 0  # Step 1 includes the warmup, also after step 0's evaluation.
    timed_seconds = durations[is_timed].sum()
    columns["tokens_per_second"] = tokens / np.where(is_timed & (durations > 0), durations, np.nan)
    return MetricsHistory(
        curves={key: create_curve(values) for key, values in columns.items()},
        skipped_steps=steps[get_column("skipped") == 1],
        failed_eval_steps=steps[~is_training][np.isnan(eval_losses)],
        step=int(steps[-1]) if lines else 0,
        eval_loss=float(eval_losses[-1]) if len(eval_losses) else None,
        token_count=int(tokens[is_training].sum()),
        seconds=float(np.where(durations < 0, timestamps, durations).sum()),
        tokens_per_second=float(tokens[is_timed].sum() / timed_seconds) if timed_seconds else None,
    )
