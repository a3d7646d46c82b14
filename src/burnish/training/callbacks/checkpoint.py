"""When a run saves checkpoints."""

import math
import time

from burnish.run.checkpoint import Checkpoint, select_best_checkpoint
from burnish.training.checkpointer import Checkpointer
from burnish.training.state import Callback, StepResult, TrainerState

_DEFAULT_INTERVAL_SECONDS = 300
_MAX_TIME_FRACTION = 0.01  # The default interval grows if saving would take more of the time.


class CheckpointCallback(Callback):
    def __init__(self, checkpointer: Checkpointer, existing_checkpoints: list[Checkpoint]) -> None:
        self.checkpointer = checkpointer
        self.is_final_step_saved = False
        best = select_best_checkpoint(existing_checkpoints)
        self._best_eval_loss = best.state["eval_loss"] if best else math.inf
        self._last_save_time, self._save_seconds = time.monotonic(), 0.0

    def handle_step_end(self, state: TrainerState, result: StepResult) -> None:
        checkpointer = self.checkpointer
        # The ranks' clocks differ, so they have to agree.
        (is_due,) = checkpointer.dist_context.reduce_flags(self._is_due(state, result))
        if not (is_due and result.is_applied) or state.step == checkpointer.identity.step_count:
            return
        start_time = time.monotonic()
        if checkpointer.save(state):
            self._last_save_time = time.monotonic()
            self._save_seconds = self._last_save_time - start_time
            if state.eval_loss is not None and state.eval_loss < self._best_eval_loss:
                self._best_eval_loss = state.eval_loss

    def handle_train_end(self, state: TrainerState) -> None:
        self.is_final_step_saved = self.checkpointer.save(state, is_complete=not state.stop_signal)

    def _is_due(self, state: TrainerState, result: StepResult) -> bool:
        if self.checkpointer.poll_for_failure():  # The next save raises the error.
            return True
        if state.eval_loss is not None and state.eval_loss < self._best_eval_loss:
            return True
        seconds = time.monotonic() - self._last_save_time

        def has_elapsed(interval: int | str) -> bool:
            if isinstance(interval, int):
                return state.step % interval == 0
            if interval == "epoch":
                return result.ends_epoch
            return seconds > 60 * float(interval.removesuffix("min"))

        if intervals := self.checkpointer.recipe.save_every:
            return any(map(has_elapsed, intervals))
        return seconds > max(_DEFAULT_INTERVAL_SECONDS, self._save_seconds / _MAX_TIME_FRACTION)
