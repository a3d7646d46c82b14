"""After the last step: the export, a few answers for the report, and the upload."""

from burnish.data.dataset import PreparedDataset
from burnish.evaluation.report_data import generate_report_answers
from burnish.exporting import hub
from burnish.exporting.export import export_adapter, export_model
from burnish.exporting.weights import CheckpointWeights
from burnish.recipe import Recipe
from burnish.reporting.report import write_report
from burnish.run.checkpoint import list_intact_checkpoints
from burnish.run.directory import Run
from burnish.utils import terminal
from burnish.utils.errors import TrainingError


def export_final_model(run: Run, recipe: Recipe, dataset: PreparedDataset) -> None:
    weights = CheckpointWeights(list_intact_checkpoints(run)[-1], recipe.trust_remote_code)
    if weights.loaded_model:
        export_adapter(weights, run.path / "adapter", verify_outputs=not recipe.merge)
    if recipe.merge:
        export_model(weights, run.path / "model", recipe)
    del weights
    run.update_state(finished=True)
    saved_paths = [str(path) for path in (run.model, run.adapter) if path]
    terminal.print_message(f"Saved {' and '.join(saved_paths)}")
    try:
        generate_report_answers(run, dataset)
    finally:
        write_final_report(run)


def write_final_report(run: Run) -> None:
    try:
        write_report([run], run.path / "report.html")
        run.update_state(reported=True)
    except TrainingError as error:
        terminal.print_warning(
            f"The report is out of date; `burnish report` writes it again. {error}"
        )


def upload_final_model(run: Run, recipe: Recipe) -> None:
    if not recipe.push or run.read_state().get("pushed") == recipe.push:
        return
    directory = run.model or run.adapter
    assert directory
    try:
        contents = hub.read_public_contents(directory)
        hub.upload_contents(contents, recipe, hub.get_uploader(run), "Upload the trained model")
    except TrainingError as error:
        terminal.print_warning(
            f"{error}. The model is in {directory}; the same command tries again."
        )
    else:
        run.update_state(pushed=recipe.push)
