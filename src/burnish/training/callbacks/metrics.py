"""Log each step to metrics.jsonl and the terminal, and warn of divergence."""

import time
from collections.abc import Callable

import torch

from burnish.kernels import memory
from burnish.run.divergence import DivergenceDetector
from burnish.run.metrics_log import MetricsLog
from burnish.training.state import Callback, StepResult, TrainerState
from burnish.utils import terminal


def format_metrics(metrics: dict[str, float]) -> str:
    """An objective's metrics, to follow the loss on a line."""
    return "".join(f"  {x.removeprefix('reward_')} {value:z.3f}" for x, value in metrics.items())


class MetricsCallback(Callback):
    """For the main rank only."""

    def __init__(
        self,
        log: MetricsLog,
        detector: DivergenceDetector,
        device: torch.device,
        step_count: int | None,
        show_progress: Callable[[float, str], None],
    ) -> None:
        self.log, self.detector, self.device = log, detector, device
        self.step_count, self.show_progress = step_count, show_progress

    def handle_train_start(self, state: TrainerState) -> None:
        self._first_step = state.step + 1
        self._reset_timer()

    def _reset_timer(self) -> None:
        self._start_time, self._timed_step_count, self._timed_token_count = time.monotonic(), 0, 0

    def handle_step_end(self, state: TrainerState, result: StepResult) -> None:
        line = result.to_json()
        line["memory_gb"] = round(memory.get_used_bytes(self.device) / 1e9, 3)
        if not result.is_applied:
            line["skipped"] = True
            terminal.print_warning(
                f"Step {result.step} was skipped: its loss or gradient is not finite."
            )
        self.log.append(**line)
        self.show_progress(result.step, self._format_progress(result))
        self._check_divergence(result)

    def _check_divergence(self, result: StepResult) -> None:
        previous = self.detector.divergence
        self.detector.add_loss(result.step, result.loss)
        if (divergence := self.detector.divergence) and not previous:
            terminal.print_warning(f"The run is diverging: {divergence}. lr may be too high.")
        elif previous and not divergence:
            terminal.print_warning(f"The loss has recovered at step {result.step:,}.")

    def _format_progress(self, result: StepResult) -> str:
        self._timed_step_count += 1
        self._timed_token_count += result.token_count
        seconds = max(time.monotonic() - self._start_time, 1e-6)
        text = f"step {result.step}" + (f"/{self.step_count}" if self.step_count else "")
        text += f"  loss {result.loss:.4f}{format_metrics(result.metrics)}"
        text += f"  {self._timed_token_count / seconds:,.0f} tokens/s"
        if self.step_count:
            remaining_seconds = seconds / self._timed_step_count * (self.step_count - result.step)
            text += f"  {terminal.format_duration(remaining_seconds)} left"
        if result.step == self._first_step:  # It includes the warmup, so later rates omit it.
            self._reset_timer()
        return text
