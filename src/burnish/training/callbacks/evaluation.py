"""Evaluate before the first step, every `eval_every` steps, and after the last step."""

from typing import Any

from burnish.data.dataset import PreparedDataset
from burnish.evaluation.losses import compute_eval_loss
from burnish.evaluation.report_data import HighestLossTracker
from burnish.inference.criterion import Criterion
from burnish.parallel.strategy import ParallelStrategy
from burnish.run.directory import Run
from burnish.run.metrics_log import MetricsLog
from burnish.training.callbacks.metrics import format_metrics
from burnish.training.state import Callback, StepResult, TrainerState
from burnish.utils import terminal


class EvaluationCallback(Callback):
    def __init__(
        self,
        run: Run,
        dataset: PreparedDataset,
        strategy: ParallelStrategy,
        criterion: Criterion,
        log: MetricsLog,
        highest_losses: HighestLossTracker,
    ) -> None:
        self.run, self.dataset, self.strategy = run, dataset, strategy
        self.criterion, self.log, self.highest_losses = criterion, log, highest_losses

    def handle_train_start(self, state: TrainerState) -> None:
        def read_logged_loss() -> float | None:
            lines = [line for line in self.run.metrics if line["step"] == state.step]
            # JSON stores a loss that is not finite as null.
            losses = [line["eval_loss"] for line in lines if "eval_loss" in line]
            return None if not losses else float("nan") if losses[-1] is None else losses[-1]

        state.eval_loss = self.strategy.dist_context.run_on_main_rank(read_logged_loss)
        if state.step == 0 or self._is_due(state.step):
            self._evaluate_once(state)

    def handle_step_end(self, state: TrainerState, result: StepResult) -> None:
        if self._is_due(state.step):
            self._evaluate_once(state)

    def handle_train_end(self, state: TrainerState) -> None:
        if not state.stop_signal:
            self._evaluate_once(state)

    def _is_due(self, step: int) -> bool:
        interval = self.dataset.recipe.eval_every
        return interval is not None and step % interval == 0

    def _evaluate_once(self, state: TrainerState) -> None:
        if state.eval_loss is not None:
            return
        self.highest_losses.clear()
        references = self.dataset.iterate_eval_references()
        result = compute_eval_loss(
            self.strategy, self.criterion, references, self.highest_losses.add_losses
        )
        state.eval_loss = result.loss
        if not self.strategy.dist_context.is_main_rank:
            return
        line: dict[str, Any] = {"step": state.step, "eval_loss": result.loss}
        message = f"step {state.step}  eval loss {result.loss:.4f}"
        line |= {f"eval_{name}": value for name, value in result.metrics.items()}
        message += format_metrics(result.metrics)
        if self.dataset.recipe.context:
            line["eval_loss_by_position"] = losses = result.loss_by_position
            message += f" (positions {', '.join(f'{k}: {v:.4f}' for k, v in losses.items())})"
        self.log.append(**line)
        terminal.print_message(message)
