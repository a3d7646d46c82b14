"""W&B and TensorBoard. Each tails metrics.jsonl in a subprocess, which isolates its failures."""

import os
from collections.abc import Sequence

from burnish.reporting.trackers import run_tracker
from burnish.run.directory import Run
from burnish.training.state import Callback, StepResult, TrainerState
from burnish.utils import terminal
from burnish.utils.signals import describe_exit_code
from burnish.utils.subprocesses import FunctionProcess

TIMEOUT_SECONDS = 30  # For each tracker to finish after the run.


class TrackerCallback(Callback):
    """For the main rank only. It starts the trackers, and warns of each one that fails."""

    def __init__(self, run: Run, names: Sequence[str], completed_steps: int) -> None:
        self._processes = {
            name: FunctionProcess(
                run_tracker,
                name,
                str(run.path),
                str(completed_steps),
                environment={"WANDB_ERROR_REPORTING": "false"} | os.environ,
                stops_on_stdin_close=True,
            )
            for name in dict.fromkeys(names)
        }

    def handle_step_end(self, state: TrainerState, result: StepResult) -> None:
        self._report_failures(has_timed_out=False)

    def close(self) -> None:
        self._report_failures(has_timed_out=False)
        for process in self._processes.values():
            process.stop(TIMEOUT_SECONDS)
        self._report_failures(has_timed_out=True)

    def _report_failures(self, has_timed_out: bool) -> None:
        for name, process in list(self._processes.items()):
            if (exit_code := process.poll()) is None:
                continue
            cause = self._processes.pop(name).collect_last_line()
            if exit_code < 0:
                cause = "did not finish in time" if has_timed_out else describe_exit_code(exit_code)
                cause = f"it {cause}"
            if exit_code:
                terminal.print_warning(f"{name} failed, but metrics.jsonl is complete: {cause}")
