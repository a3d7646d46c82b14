"""Send metrics.jsonl to W&B or TensorBoard. It runs in a subprocess, so it imports no torch."""

import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.run.directory import Run
from burnish.utils.signals import call_on_stdin_close

MetricsLines = Iterator[dict[str, float]]


def run_tracker(name: str, run_directory: str, completed_steps: str) -> None:
    """The entry point of a tracker's subprocess. It returns after stdin is closed."""
    run, stdin_closed = Run(Path(run_directory)), threading.Event()
    last_step = int(completed_steps)
    first_step = last_step + 1 if last_step else 0  # A new run evaluates at step 0.
    call_on_stdin_close(stdin_closed.set)

    def tail_metrics() -> MetricsLines:
        with (run.path / "metrics.jsonl").open() as file:
            partial_line, is_last_read = "", False
            while not is_last_read:
                is_last_read = stdin_closed.wait(1)
                *complete_lines, partial_line = (partial_line + file.read()).split("\n")
                for line in map(json.loads, complete_lines):
                    if line["step"] >= first_step:
                        yield {
                            key: value
                            for key, value in line.items()
                            if isinstance(value, int | float)
                        }

    log_metrics = {"wandb": _log_to_wandb, "tensorboard": _log_to_tensorboard}[name]
    log_metrics(run, first_step, tail_metrics())


def _log_to_wandb(run: Run, first_step: int, lines: MetricsLines) -> None:
    import wandb

    recipe = run.recipe
    wandb_run: Any = wandb.init(
        project=recipe.wandb.project or os.environ.get("WANDB_PROJECT", "burnish"),
        entity=recipe.wandb.entity,
        name=recipe.wandb.name or run.path.name,
        id=run.read_state()["id"],
        resume="allow",
        dir=run.path,
        config=recipe.to_dict(),
        allow_val_change=True,
        settings=wandb.Settings(console="off", silent=True, disable_git=True, save_code=False),
    )
    # W&B's built-in step cannot decrease, but a resume from an earlier checkpoint repeats steps.
    wandb_run.define_metric("*", step_metric="step")
    for line in lines:
        wandb_run.log(line)
    wandb_run.finish()


def _log_to_tensorboard(run: Run, first_step: int, lines: MetricsLines) -> None:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(run.path / "tensorboard"), flush_secs=5)
    # This hides the events that an earlier attempt logged after the checkpoint's step.
    writer.add_event(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))
    for line in lines:
        step = int(line.pop("step"))
        values = [Summary.Value(tag=key, simple_value=value) for key, value in line.items()]
        writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
    writer.close()
