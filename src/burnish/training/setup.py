"""Assemble the trainer of a planned job, run it, and report how it ended."""

from contextlib import ExitStack
from dataclasses import replace

from burnish.data.dataset import PreparedDataset
from burnish.data.preview import report_stream_problems
from burnish.data.sample import create_samples
from burnish.data.sampler import BatchSampler
from burnish.evaluation.report_data import HighestLossTracker
from burnish.inference.criterion import Criterion, create_criterion
from burnish.inference.scoring import ScoreCache
from burnish.objectives import create_objective
from burnish.parallel.builder import build_strategy, load_frozen_runner
from burnish.planning.job import PlannedJob
from burnish.run.identity import READER_CHANGED_HINT, RunIdentity
from burnish.run.resume import ResumePlan, initialize_run_directory
from burnish.training.batch_sources import read_batches
from burnish.training.callbacks.checkpoint import CheckpointCallback
from burnish.training.callbacks.evaluation import EvaluationCallback
from burnish.training.callbacks.metrics import MetricsCallback
from burnish.training.callbacks.report import ReportCallback
from burnish.training.callbacks.trackers import TrackerCallback
from burnish.training.checkpointer import Checkpointer
from burnish.training.optimizer import Optimizer
from burnish.training.reference_scores import fill_score_cache, write_scores
from burnish.training.schedule import LearningRateSchedule
from burnish.training.state import Callback, TrainerState
from burnish.training.summary import print_summary
from burnish.training.trainer import Trainer
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import Interrupted, TrainingError, UserError
from burnish.utils.signals import catch_stop_signals


def train_job(
    job: PlannedJob,
    identity: RunIdentity,
    resume_plan: ResumePlan,
    dataset: PreparedDataset,
    dist_context: DistributedContext,
) -> None:
    probe_samples = create_samples(dataset.get_probe_sequences())
    is_precision_automatic = identity.recipe.precision == "auto"
    job, loaded_model, strategy = build_strategy(
        job, probe_samples, dist_context, is_precision_automatic
    )
    recipe = identity.recipe.model_copy(update={"precision": job.inputs.options.precision})
    identity, checkpoint = replace(identity, recipe=recipe), resume_plan.checkpoint
    frozen_runner = load_frozen_runner(job, probe_samples)
    objective = create_objective(recipe, dataset.max_length)
    criterion = create_criterion(objective, job, strategy, frozen_runner)
    print_summary(job, recipe, dataset, checkpoint)
    scores = criterion.training_scorers.reference
    if isinstance(scores, ScoreCache):
        fill_score_cache(scores, objective, dataset, strategy, checkpoint)
    optimizer = Optimizer(strategy, recipe)
    checkpointer = Checkpointer(resume_plan.run, identity, dataset, loaded_model, optimizer)
    state = checkpointer.restore(checkpoint) if checkpoint else TrainerState()
    sampler = _restore_sampler(dataset, state)
    dist_context.run_on_main_rank(lambda: initialize_run_directory(resume_plan, identity))
    if isinstance(scores, ScoreCache):
        dist_context.run_on_main_rank(lambda: write_scores(scores, resume_plan.run))
    checkpoint_callback = CheckpointCallback(checkpointer, checkpointer.load_history(state.step))

    assert recipe.schedule and recipe.lr is not None and recipe.warmup is not None
    schedule = LearningRateSchedule(
        recipe.schedule, recipe.lr, recipe.min_lr, recipe.warmup, dataset.step_count
    )
    with ExitStack() as resources:
        signals = resources.enter_context(catch_stop_signals())
        callbacks = _create_callbacks(checkpoint_callback, criterion, dataset, state, resources)
        trainer = Trainer(
            strategy, optimizer, criterion, schedule, recipe.seed, state, callbacks, signals
        )
        try:
            trainer.train(read_batches(dataset, sampler, state.step, dist_context))
        except Exception as error:
            _save_after_error(error, checkpointer, trainer)
            raise
    _require_completed(state, checkpoint_callback.is_final_step_saved)


def _restore_sampler(dataset: PreparedDataset, state: TrainerState) -> BatchSampler:
    recipe = dataset.recipe
    sampler = BatchSampler(recipe, dataset.loaders, state.sampler_state, report_stream_problems)
    if state.step and state.buffer_digests != sampler.get_buffer_digests():
        message = f"The rows that the run had reached at step {state.step} have changed."
        if recipe.defaults_version == 1:
            message += f" {READER_CHANGED_HINT}"
        raise UserError(f"{message} Restore the rows, or add --restart.")
    return sampler


def _create_callbacks(
    checkpoint_callback: CheckpointCallback,
    criterion: Criterion,
    dataset: PreparedDataset,
    state: TrainerState,
    resources: ExitStack,
) -> list[Callback]:
    """In their order: metrics, trackers, evaluation, checkpoint, report."""
    checkpointer = checkpoint_callback.checkpointer
    run, strategy, log = checkpointer.run, checkpointer.strategy, checkpointer.log
    highest_losses = HighestLossTracker(dataset)
    callbacks: list[Callback] = [checkpoint_callback]
    if dataset.recipe.has_eval_data:
        evaluation = EvaluationCallback(run, dataset, strategy, criterion, log, highest_losses)
        callbacks.insert(0, evaluation)
    if not strategy.dist_context.is_main_rank:
        resources.callback(checkpointer.close)
        return callbacks
    trackers = TrackerCallback(run, dataset.recipe.trackers, state.step)
    resources.callback(trackers.close)
    resources.callback(checkpointer.close)  # It runs first, since trackers may be slow to finish.
    show_progress = resources.enter_context(
        terminal.show_progress(terminal.stdout_console, dataset.step_count)
    )
    metrics = MetricsCallback(
        log, checkpointer.detector, strategy.runner.device, dataset.step_count, show_progress
    )
    return [metrics, trackers, *callbacks, ReportCallback(run, dataset, highest_losses)]


def _save_after_error(error: Exception, checkpointer: Checkpointer, trainer: Trainer) -> None:
    """Save the last completed step. Burnish's own errors are raised again, naming that step."""
    is_on_all_ranks = isinstance(error, UserError | TrainingError)
    if checkpointer.dist_context.world_size > 1 and not is_on_all_ranks:  # Saving needs them all.
        return
    is_saved = checkpointer.save_after_error(trainer.state)
    for callback in trainer.callbacks:
        if isinstance(callback, ReportCallback):
            callback.update_report()
    if not is_saved:
        return
    message = f"Step {trainer.state.step} is saved"
    if isinstance(error, UserError):  # In rows that are read during training.
        raise UserError(f"{error} {message}: fix the data, and add `--resume last`.") from None
    if isinstance(error, TrainingError):
        raise TrainingError(f"{error} {message}.") from error.__cause__
    terminal.print_warning(f"{message}. The same command resumes the run.")


def _require_completed(state: TrainerState, is_saved: bool) -> None:
    if state.stop_signal:
        message = f"Step {state.step} is saved." if is_saved else "Nothing new is saved."
        terminal.print_warning(message)
        raise Interrupted(state.stop_signal)
    if not is_saved:
        hint = "a lower lr" if state.update_count else "precision: fp32"
        raise TrainingError(f"The model's loss is not finite, so it is not saved. Try {hint}.")
