"""The training loop, for every objective and parallelism strategy."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from burnish.inference.criterion import Criterion
from burnish.kernels.device import start_host_copy
from burnish.kernels.profiles import get_device_profile
from burnish.model.runner import ModelRunner
from burnish.parallel.step_loss import StepLoss
from burnish.parallel.strategy import ParallelStrategy, StepCancelledError, StepOutOfMemoryError
from burnish.training.optimizer import Optimizer
from burnish.training.schedule import LearningRateSchedule
from burnish.training.state import Batch, Callback, StepResult, TrainerState
from burnish.utils.errors import TrainingError

MAX_CONSECUTIVE_SKIPS = 5


def overlaps_steps(runner: ModelRunner) -> bool:
    """In fp16, a step's loss scale depends on the result of the previous step."""
    return get_device_profile(runner.device).overlaps_steps and runner.dtype != torch.float16


@dataclass
class Trainer:
    """A GPU computes the next step's gradient while the callbacks handle the previous step."""

    strategy: ParallelStrategy
    optimizer: Optimizer
    criterion: Criterion
    schedule: LearningRateSchedule
    seed: int
    state: TrainerState
    callbacks: Sequence[Callback]
    signals: list[int]  # Stop signals, appended as this process receives them.
    _pending_step: Callable[[], None] | None = None

    def train(self, batches: Iterable[Batch]) -> None:
        for callback in self.callbacks:
            callback.handle_train_start(self.state)
        with suppress(StepCancelledError):
            try:
                for step, batch in enumerate(batches, self.state.step + 1):
                    self._launch_step(step, batch)
                    if not overlaps_steps(self.strategy.runner):
                        self._finish_pending_step()
            except Exception:
                self._finish_pending_step()
                raise
            self._finish_pending_step()
        all_signals = self.strategy.dist_context.all_gather(self.signals[:1])
        self.state.stop_signal = next((x for signals in all_signals for x in signals), None)
        for callback in self.callbacks:
            callback.handle_train_end(self.state)

    def _launch_step(self, step: int, batch: Batch) -> None:
        """Queue a step's gradient and update on the device."""
        state, lr = self.state, self.schedule(step)
        scales_loss = self.strategy.runner.dtype == torch.float16
        while True:
            loss_scale = state.loss_scale if scales_loss else 1.0
            losses = self._compute_gradients(step, batch, loss_scale)
            self._finish_pending_step()
            state.has_unfinished_step = True
            grad_norm = self.optimizer.apply_update(lr, losses[:, 0].sum(), loss_scale)
            self.strategy.runner.refresh_weights()
            read_values = start_host_copy(torch.cat([grad_norm[None], losses.flatten()]))
            if loss_scale == 1 or not _has_overflowed(*read_values()):
                break
            state.loss_scale /= 2  # No update was applied, so the step is retried.
            state.has_unfinished_step = False
        if scales_loss and step % 500 == 0:
            state.loss_scale *= 2
        self._pending_step = partial(self._finish_step, step, batch, lr, read_values)

    def _compute_gradients(self, step: int, batch: Batch, loss_scale: float) -> Tensor:
        """Returns each sample's terms of the step's loss and statistics."""
        strategy, criterion, objective = self.strategy, self.criterion, self.criterion.objective
        model, device = strategy.runner.model, strategy.runner.device
        scale = loss_scale / objective.compute_normalizer(batch.samples)
        step_loss = StepLoss(objective, torch.full((), scale, device=device), criterion.teacher)
        while True:
            # Dropout depends on no earlier step, so a resume needs no generator's state.
            torch.manual_seed(hash((self.seed, step, strategy.dist_context.rank)) % 2**63)
            try:
                samples = objective.annotate_samples(batch.samples, criterion.training_scorers)
                # Setting the mode visits every module, which takes milliseconds.
                if model.training != objective.uses_dropout:
                    model.train(objective.uses_dropout)
                losses = strategy.accumulate_gradients(samples, step_loss, self._has_signal)
                return losses / loss_scale
            except StepOutOfMemoryError:
                strategy.reduce_micro_batch_size(step)

    def _has_signal(self) -> bool:
        return bool(self.signals)

    def _finish_pending_step(self) -> None:
        finish_step, self._pending_step = self._pending_step, None
        if finish_step:
            finish_step()

    def _finish_step(
        self, step: int, batch: Batch, lr: float, read_values: Callable[[], list[float]]
    ) -> None:
        grad_norm, *losses = read_values()  # The step's only wait for the device.
        result = StepResult.from_batch(step, batch, self.criterion.objective, lr, grad_norm, losses)
        self.state.advance(batch, result)
        for callback in self.callbacks:
            callback.handle_step_end(self.state, result)
        if any(self.strategy.dist_context.reduce_flags(self._has_signal())):
            raise StepCancelledError
        if (skip_count := self.state.consecutive_skip_count) >= MAX_CONSECUTIVE_SKIPS:
            raise TrainingError(
                f"The loss or its gradient was not finite in {skip_count} steps in a row, up "
                f"to step {step}. Try a lower lr, or precision: fp32."
            )


def _has_overflowed(grad_norm: float, *losses: float) -> bool:
    return not math.isfinite(grad_norm) and math.isfinite(sum(losses))
