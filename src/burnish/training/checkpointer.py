"""Write a run's checkpoints in the background, and restore one."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.dataset import PreparedDataset
from burnish.data.sample import TokenSequence, create_samples
from burnish.exporting.background_upload import BackgroundUploader
from burnish.model.embeddings import VocabularyInfo
from burnish.model.load import LoadedModel
from burnish.parallel.runner_selection import serialize_kernels
from burnish.run.checkpoint import (
    Checkpoint,
    list_intact_checkpoints,
    serialize_state,
    write_state,
    write_tensors,
)
from burnish.run.diagnosis import replay_losses
from burnish.run.directory import Run
from burnish.run.divergence import DivergenceDetector, get_loss_margin
from burnish.run.identity import RunIdentity
from burnish.run.metadata import write_model_metadata
from burnish.run.metrics_log import MetricsLog
from burnish.run.probe import (
    Probe,
    create_fixed_sequence,
    read_probe,
    serialize_probes,
    write_probe_sequences,
)
from burnish.run.retention import prune_checkpoints
from burnish.training.optimizer import Optimizer
from burnish.training.state import TrainerState
from burnish.utils import files, terminal
from burnish.utils.errors import TrainingError, summarize_error


class Checkpointer:
    """All ranks call its methods together."""

    def __init__(
        self,
        run: Run,
        identity: RunIdentity,
        dataset: PreparedDataset,
        loaded_model: LoadedModel,
        optimizer: Optimizer,
    ) -> None:
        self.run, self.identity, self.recipe = run, identity, identity.recipe
        self.dataset, self.loaded_model, self.optimizer = dataset, loaded_model, optimizer
        self.strategy, self.dist_context = optimizer.strategy, optimizer.strategy.dist_context
        self.log, self.detector = MetricsLog(run.path), DivergenceDetector()  # The main rank's.
        self.uploader = BackgroundUploader(
            run.path / ".upload.partial", self.recipe.trust_remote_code
        )
        self._vocabulary = VocabularyInfo.from_dataset(dataset)
        self._partial_directory = run.path / ".checkpoint.partial"
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[Path | None] | None = None
        self._saved_step = self._saved_update_count = 0
        self._healthy_probe_loss = math.inf
        self._probe_sequences = dataset.get_probe_sequences(4)
        self._initial_losses = self._compute_losses(self._probe_sequences)  # Before any restore.

    def restore(self, checkpoint: Checkpoint) -> TrainerState:
        self.optimizer.restore_state(
            lambda state: checkpoint.read_tensors(self._collect_tensors(state), self.dist_context)
        )
        self.strategy.runner.refresh_weights()
        probe = self.dist_context.run_on_main_rank(lambda: read_probe(checkpoint))
        loss = self._compute_losses(probe.sequences).mean()
        if not abs(loss - probe.loss) <= 0.05 * (2 + probe.loss):
            raise TrainingError(
                f"{checkpoint.path} gives a loss of {loss:.4f} where it gave {probe.loss:.4f}. "
                "It is damaged, or the base model has changed. Set resume to an earlier one."
            )
        return TrainerState.from_json(checkpoint.state["progress"])

    def load_history(self, step: int) -> list[Checkpoint]:
        """Call it once the run directory is at `step`. Returns the checkpoints that it has."""
        checkpoints = self.dist_context.run_on_main_rank(lambda: list_intact_checkpoints(self.run))
        self._saved_step = step if checkpoints else 0
        for checkpoint in checkpoints:
            self._saved_update_count = checkpoint.state["progress"]["applied"]
            if checkpoint.state.get("healthy"):
                self._healthy_probe_loss = checkpoint.state["probe"]["loss"]
        self.dist_context.run_on_main_rank(
            lambda: write_probe_sequences(self.run, self._probe_sequences)
        )
        if self.dist_context.is_main_rank:
            self.detector = replay_losses(self.run.metrics)
        return checkpoints

    def save(self, state: TrainerState, is_complete: bool = False) -> bool:
        """False if the weights are not finite. It returns once the kernel has the tensors."""
        self._wait_on_all_ranks()
        self.dist_context.run_on_main_rank(self.log.flush)
        has_eval_loss = state.eval_loss is not None and math.isfinite(state.eval_loss)
        outcome: dict[str, Any] = {
            "complete": is_complete,
            "eval_loss": state.eval_loss if has_eval_loss else None,
        }
        if state.step == self._saved_step > 0:
            if is_complete:
                self.dist_context.run_on_main_rank(lambda: self._update_last_checkpoint(outcome))
            return True
        if not (state.update_count and math.isfinite((probe := self._run_probes())["loss"])):
            return False
        # The latest update may have broken weights whose training loss is not known yet.
        probe_limit = self._healthy_probe_loss + get_loss_margin(self._healthy_probe_loss)
        is_healthy = probe["loss"] <= probe_limit and not (
            self.detector.is_loss_high or state.consecutive_skip_count
        )
        outcome |= {"probe": probe, "healthy": is_healthy}
        try:
            with files.translate_write_errors(self.run.path):
                tensors = self._collect_tensors(self.optimizer.get_state())
                write_tensors(self._partial_directory, tensors, self.dist_context)
            self.dist_context.run_on_main_rank(lambda: self._start_commit(state, outcome))
        except TrainingError:
            files.remove_path(self._partial_directory)
            raise
        self._saved_step, self._saved_update_count = state.step, state.update_count
        if is_healthy:
            self._healthy_probe_loss = probe["loss"]
        return True

    def save_after_error(self, state: TrainerState) -> bool:
        """Whether `state.step` is on the disk. A second error only gives a warning."""
        has_no_new_update = state.update_count == self._saved_update_count
        if state.has_unfinished_step or (has_no_new_update and state.consecutive_skip_count):
            return False
        try:
            is_saved = self.save(state)
            self._wait_on_all_ranks()
        except Exception as error:
            terminal.print_warning(f"Cannot save step {state.step}: {summarize_error(error)}")
            return False
        return is_saved

    def poll_for_failure(self) -> bool:
        """Start the upload of a finished write. Returns whether the write has failed."""
        self.uploader.poll()
        if not (self._pending_write and self._pending_write.done()):
            return False
        if self._pending_write.exception():
            return True
        self.wait_for_write()
        return False

    def wait_for_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write and (path := pending_write.result()) and self.recipe.push:
            self.uploader.upload_if_idle(path, self.recipe.push)

    def close(self) -> None:
        self._executor.shutdown()
        self.uploader.close()
        if self._pending_write:
            self._pending_write.result()

    def _wait_on_all_ranks(self) -> None:
        try:
            self.dist_context.run_on_main_rank(self.wait_for_write)
        except TrainingError:
            self._saved_step = self._saved_update_count = 0
            files.remove_path(self._partial_directory)
            self.dist_context.all_gather(None)
            raise

    def _collect_tensors(self, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
        groups = {
            "model": self.strategy.get_checkpoint_weights(self.recipe.method == "full"),
            "optimizer": optimizer_state,
            "before": self.loaded_model.initial_weight_samples,
        }
        return {
            f"{prefix}.{name}": tensor
            for prefix, tensors in groups.items()
            for name, tensor in tensors.items()
        }

    def _compute_losses(self, sequences: Sequence[TokenSequence]) -> np.ndarray:
        with torch.compiler.set_stance("force_eager"):  # Or evaluation would have to be compiled.
            return -np.concatenate(self.strategy.score_samples(create_samples(sequences)))

    def _run_probes(self) -> dict[str, Any]:
        """The losses that a resume or an export has to reproduce."""
        fixed_sequences = [create_fixed_sequence(self.dataset.vocabulary.tokenizer)]
        all_losses = self._compute_losses([*self._probe_sequences, *fixed_sequences])
        losses, fixed_losses = np.split(all_losses, [len(self._initial_losses)])
        loss_change = float(np.abs(losses - self._initial_losses).mean())
        return serialize_probes(
            Probe(self._probe_sequences, float(losses.mean()), True, loss_change),
            Probe(fixed_sequences, float(fixed_losses.mean()), False),
        )

    def _start_commit(self, state: TrainerState, outcome: dict[str, Any]) -> None:
        directory, model = self._partial_directory, self.loaded_model.model
        with files.translate_write_errors(self.run.path):
            write_model_metadata(directory / "about", model, self.dataset.vocabulary, self.recipe)
            (directory / "recipe.yaml").write_text(self.recipe.to_yaml(), encoding="utf-8")
        self._pending_write = self._executor.submit(self._commit, self._serialize(state) | outcome)

    def _serialize(self, state: TrainerState) -> dict[str, Any]:
        runner, plan, base = self.strategy.runner, self.strategy.plan, Path(self.recipe.model)
        return {
            "progress": state.to_json(),
            "cut": {"shape": plan.dims.to_json(), "tokens": plan.micro_batch_tokens},
            "tokens": self._vocabulary.to_json(),
            "kernels": serialize_kernels(self.strategy.get_kernels(), runner.dtype, runner.device),
            "tied": self.loaded_model.has_tied_embeddings,
            "removed_prefixes": self.loaded_model.removed_prefixes,
            "run_id": self.run.read_state()["id"],
            "base": str(base.resolve()) if base.exists() else self.recipe.model,
            **self.identity.to_json(),
        }

    def _update_last_checkpoint(self, outcome: dict[str, Any]) -> None:
        last = Checkpoint(self.run.checkpoints[-1])
        files.write_text(last.path / "checkpoint.json", serialize_state(last.state | outcome))

    def _commit(self, stored_state: dict[str, Any]) -> Path | None:
        """Checksum, sync and rename the checkpoint. Returns its path, unless it is the last."""
        path = self.run.path / "checkpoints" / f"step-{stored_state['progress']['step']:06d}"
        with files.translate_write_errors(self.run.path):
            write_state(self._partial_directory, stored_state)
            files.sync_file(self.run.path / "metrics.jsonl")
            path.parent.mkdir(exist_ok=True)
            files.rename_durably(self._partial_directory, path)
            if isinstance(self.recipe.keep, int):
                prune_checkpoints(self.run, self.recipe.keep, self.uploader.active_checkpoint)
        return None if stored_state["complete"] else path
