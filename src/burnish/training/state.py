"""What the trainer and its callbacks exchange."""

import math
from dataclasses import dataclass, field
from typing import Any

from burnish.data.sample import Sample
from burnish.data.sampler import SampleReference
from burnish.objectives.base import Objective


@dataclass
class TrainerState:
    """With the weights and the optimizer's state, it is all that a resume needs."""

    step: int = 0
    sampler_state: Any = None
    buffer_digests: Any = None
    loss_scale: float = 2.0**16  # fp16 gradients underflow unless the loss is scaled up.
    consecutive_skip_count: int = 0
    update_count: int = 0

    # Not stored.
    eval_loss: float | None = None  # Of `step`, once it has been evaluated.
    stop_signal: int | None = None  # The signal that ended training early.
    has_unfinished_step: bool = False  # Then the weights may be ahead of `step`.

    def advance(self, batch: "Batch", result: "StepResult") -> None:
        self.step, self.eval_loss, self.has_unfinished_step = result.step, None, False
        self.sampler_state, self.buffer_digests = batch.sampler_state, batch.buffer_digests
        if result.is_applied:
            self.update_count, self.consecutive_skip_count = self.update_count + 1, 0
        else:
            self.consecutive_skip_count += 1

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "step": self.step,
            "order": self.sampler_state,
            "blocks": self.buffer_digests,
            "loss_scale": self.loss_scale,
            "skips": self.consecutive_skip_count,
            "applied": self.update_count,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "TrainerState":
        return TrainerState(
            step=stored["step"],
            sampler_state=stored["order"],
            buffer_digests=stored["blocks"],
            loss_scale=stored["loss_scale"],
            consecutive_skip_count=stored["skips"],
            update_count=stored["applied"],
        )


@dataclass(frozen=True)
class Batch:
    """One step's samples, and the sampler's state after them. The sampler may be further ahead."""

    samples: list[Sample]
    references: list[SampleReference]
    sampler_state: Any
    buffer_digests: Any
    ends_epoch: bool


@dataclass(frozen=True)
class StepResult:
    step: int
    loss: float
    lr: float
    grad_norm: float
    token_count: int
    trained_token_count: int
    sample_losses: list[tuple[SampleReference, float]]
    ends_epoch: bool = False
    metrics: dict[str, float] = field(default_factory=dict)  # The objective's.

    @staticmethod
    def from_batch(
        step: int,
        batch: Batch,
        objective: Objective,
        lr: float,
        grad_norm: float,
        terms: list[float],
    ) -> "StepResult":
        """`terms` are `objective.compute_losses`, flattened and divided by the normalizer."""
        column_count = 1 + objective.statistic_count
        loss_terms, *statistic_terms = (terms[i::column_count] for i in range(column_count))
        normalizers = [objective.compute_normalizer([sample]) for sample in batch.samples]
        total = sum(normalizers)
        losses = (term * total / x for term, x in zip(loss_terms, normalizers, strict=True))
        return StepResult(
            step,
            sum(loss_terms),
            lr,
            grad_norm,
            sum(sample.token_count for sample in batch.samples),
            sum(sample.trained_token_count for sample in batch.samples),
            [*zip(batch.references, losses, strict=True)],
            batch.ends_epoch,
            objective.compute_metrics([*map(sum, statistic_terms)]),
        )

    @property
    def is_applied(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)

    def to_json(self) -> dict[str, Any]:
        """The keys are those of metrics.jsonl."""
        return {
            "step": self.step,
            "loss": self.loss,
            "lr": self.lr,
            "grad_norm": self.grad_norm,
            "tokens": self.token_count,
            "trained_tokens": self.trained_token_count,
            **self.metrics,
        }


class Callback:
    """The trainer calls its callbacks in order, on every rank.

    During a call, the weights and the optimizer's state are those of `state.step`.
    """

    def handle_train_start(self, state: TrainerState) -> None:
        pass

    def handle_step_end(self, state: TrainerState, result: StepResult) -> None:
        pass

    def handle_train_end(self, state: TrainerState) -> None:
        pass
