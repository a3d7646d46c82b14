"""`burnish train`: lock the run directory, then train, export and upload whatever is left to do."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.data.summary import list_dataset_warnings
from burnish.exporting import hub
from burnish.exporting.hub_repo import Uploader
from burnish.kernels.device import configure_process
from burnish.planning.frozen_model import find_frozen_model
from burnish.planning.inputs import ParallelDims
from burnish.planning.job import plan_job
from burnish.recipe import RUNTIME_KEYS, ModelOptions
from burnish.run.diagnosis import diagnose_run
from burnish.run.directory import Run
from burnish.run.identity import READER_CHANGED_HINT, RunIdentity
from burnish.run.resume import ResumePlan, initialize_run_directory, lock_run_directory, plan_resume
from burnish.training.defaults import check_requirements, resolve_identity
from burnish.training.finalization import export_final_model, upload_final_model, write_final_report
from burnish.training.inputs import RunInputs, find_sibling_runs
from burnish.training.setup import train_job
from burnish.training.summary import print_summary
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import UserError


def run_training(
    inputs: RunInputs, dist_context: DistributedContext, launch: dict[str, Any], dry_run: bool
) -> Run:
    identity = resolve_identity(inputs, dist_context)
    recipe, run = identity.recipe, Run(Path(str(identity.recipe.out)))
    check_requirements(recipe, inputs.dataset)
    with ExitStack() as locks:
        if not dry_run:
            dist_context.run_on_main_rank(lambda: locks.enter_context(lock_run_directory(run)))
            if not all(dist_context.all_gather((run.path / ".lock").exists())):
                raise UserError(f"Not every host sees {run.path}. Put out on a shared file system.")
        resume_plan = dist_context.run_on_main_rank(
            lambda: replace(plan_resume(run, identity, inputs.restart), launch=launch)
        )
        if recipe.push and not (dry_run or resume_plan.is_finished):
            is_new = inputs.restart or not run.find_path("recipe.yaml")
            uploader = Uploader(None) if is_new else hub.get_uploader(run)
            dist_context.run_on_main_rank(lambda: hub.require_access(recipe, uploader))
        if not run.find_path("recipe.yaml"):
            _warn_of_superseded_run(identity)
        if resume_plan.is_finished:
            terminal.print_message(
                f"{run.path} is already trained. To train it again, add --restart."
            )
        elif not resume_plan.is_training_complete:
            _plan_and_train(inputs, identity, resume_plan, dist_context, dry_run)
        if dist_context.is_main_rank and not dry_run:
            _finalize_run(inputs, identity, resume_plan)
    return run


def _warn_of_superseded_run(identity: RunIdentity) -> None:
    """The same command gets another default `out` than in 0.3.0 if its data is read differently."""
    if not str(identity.recipe.out).startswith(identity.recipe.default_out_prefix):
        return
    for sibling in find_sibling_runs(identity.recipe):
        state = sibling.read_state()
        if "defaults_version" in state or state.get("finished"):
            continue
        differences = RunIdentity.from_json(sibling.recipe, state).describe_differences(identity)
        if differences.keys() <= RUNTIME_KEYS:
            terminal.print_warning(
                f"This is a new run: {sibling.path} has the same settings but other tokens. "
                + READER_CHANGED_HINT
            )


def _plan_and_train(
    inputs: RunInputs,
    identity: RunIdentity,
    resume_plan: ResumePlan,
    dist_context: DistributedContext,
    dry_run: bool,
) -> None:
    recipe, dataset, checkpoint = identity.recipe, inputs.dataset, resume_plan.checkpoint
    stored_partition = None
    if checkpoint and checkpoint.recipe.memory == recipe.memory:
        # The same micro-batches round the same way, whatever memory is free now.
        stored = checkpoint.state["cut"]
        stored_partition = ParallelDims.from_json(stored["shape"]), stored["tokens"]
    stored_kernels = checkpoint.state.get("kernels") if checkpoint else None
    options = ModelOptions.from_recipe(recipe)
    frozen_model = find_frozen_model(recipe, inputs.config, dataset)
    job = plan_job(
        options,
        inputs.config,
        dataset,
        dist_context,
        stored_partition,
        stored_kernels,
        frozen_model,
    )
    warnings = [*list_dataset_warnings(dataset)]
    for key in recipe.get_unused_keys():
        warnings.append(f"{key} has no effect with this objective, method and optimizer.")
    for warning in warnings + resume_plan.warnings:
        terminal.print_warning(warning)
    if dry_run:
        print_summary(job, recipe, dataset, checkpoint)
        return
    with configure_process(job.inputs.device, job.plan.peak_bytes, recipe.memory):
        train_job(job, identity, resume_plan, dataset, dist_context)
        gc.collect()  # The model has to be released before the export.


def _finalize_run(inputs: RunInputs, identity: RunIdentity, resume_plan: ResumePlan) -> None:
    run, recipe = resume_plan.run, identity.recipe
    if resume_plan.checkpoint and resume_plan.is_training_complete:
        precision = resume_plan.checkpoint.recipe.precision
        trained_recipe = recipe.model_copy(update={"precision": precision})
        initialize_run_directory(resume_plan, replace(identity, recipe=trained_recipe))
    if not resume_plan.is_finished:
        export_final_model(run, recipe, inputs.dataset)
    elif not run.read_state().get("reported"):
        write_final_report(run)
    upload_final_model(run, recipe)
    for problem in diagnose_run(run, run.metrics):
        terminal.print_warning(problem)
