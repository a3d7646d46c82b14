"""Describe a run's divergence or worsened evaluation loss, for the terminal and the report."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from burnish.run.checkpoint import Checkpoint, list_intact_checkpoints, select_best_checkpoint
from burnish.run.directory import Run
from burnish.run.divergence import DivergenceDetector

Metrics = Sequence[Mapping[str, Any]]


def replay_losses(metrics: Metrics) -> DivergenceDetector:
    detector = DivergenceDetector()
    for line in metrics:
        detector.add_loss(line["step"], line.get("loss"))
    return detector


def diagnose_run(run: Run, metrics: Metrics) -> list[str]:
    checkpoints, problems = list_intact_checkpoints(run), []
    if divergence := replay_losses(metrics).divergence:
        problems.append(f"The run diverged: {divergence}. Train again with a lower lr.")
        healthy_checkpoints = [
            checkpoint
            for checkpoint in checkpoints
            # A step's loss is computed with the weights of the step before it.
            if checkpoint.step < divergence.step - 1 and checkpoint.state.get("healthy", True)
        ]
        if healthy_checkpoints:
            command = _format_export_command(run, str(healthy_checkpoints[-1].step))
            problems.append(f"To export the last checkpoint from before that: {command}")
    if run.finished:
        problems += _compare_evaluations(run, metrics, select_best_checkpoint(checkpoints))
    return problems


def _compare_evaluations(run: Run, metrics: Metrics, best: Checkpoint | None) -> list[str]:
    losses = {line["step"]: line["eval_loss"] for line in metrics if line.get("eval_loss")}
    if not (final_loss := losses.get(metrics[-1]["step"]) if metrics else None):
        return []

    def is_clearly_lower(loss: float) -> bool:
        return final_loss > 1.02 * loss + 0.01

    problems, prefix = [], f"The final model's evaluation loss is {final_loss:.4f}"
    if 0 in losses and is_clearly_lower(losses[0]):
        problems.append(f"{prefix}, worse than the {losses[0]:.4f} before training.")
    if best and is_clearly_lower(best_loss := best.state["eval_loss"]):
        problems.append(
            f"{prefix}, worse than the {best_loss:.4f} of step {best.step:,}. To export that "
            f"checkpoint: {_format_export_command(run, 'best')}"
        )
    return problems


def _format_export_command(run: Run, checkpoint_name: str) -> str:
    return shlex.join(["burnish", "export", str(run.path), "--checkpoint", checkpoint_name])
