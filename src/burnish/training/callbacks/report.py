"""Keep report.html up to date during training."""

import time

from burnish.data.dataset import PreparedDataset
from burnish.evaluation import report_data
from burnish.reporting.report import write_report
from burnish.run.directory import Run
from burnish.training.state import Callback, StepResult, TrainerState
from burnish.utils import terminal
from burnish.utils.errors import summarize_error

_MIN_INTERVAL_SECONDS = 60
_MAX_TIME_FRACTION = 0.005


class ReportCallback(Callback):
    """For the main rank only."""

    def __init__(
        self, run: Run, dataset: PreparedDataset, highest_losses: report_data.HighestLossTracker
    ) -> None:
        self.run, self.dataset, self.highest_losses = run, dataset, highest_losses
        self._next_update_time = time.monotonic() + _MIN_INTERVAL_SECONDS
        run.write_note("data", report_data.summarize_dataset(dataset))
        report_data.write_evaluation_examples(run, dataset)

    def handle_step_end(self, state: TrainerState, result: StepResult) -> None:
        is_early = result.step <= (self.dataset.step_count or 100) // 10  # All losses are high.
        if not (is_early or self.dataset.recipe.has_eval_data):
            self.highest_losses.add_losses(result.sample_losses)
        if time.monotonic() > self._next_update_time:
            self.update_report()

    def handle_train_end(self, state: TrainerState) -> None:
        self.update_report()

    def update_report(self) -> None:
        start_time = time.monotonic()
        try:
            if rows := self.highest_losses.get_rows():
                self.run.write_note("hardest", rows)
            write_report([self.run], self.run.path / "report.html")
        except Exception as error:  # No failure of the report may stop the run.
            terminal.print_warning(f"Cannot update the report: {summarize_error(error)}")
        interval = (time.monotonic() - start_time) / _MAX_TIME_FRACTION
        self._next_update_time = time.monotonic() + max(_MIN_INTERVAL_SECONDS, interval)
