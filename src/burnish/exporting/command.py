"""`burnish export`: any checkpoint as a model directory, an adapter or a GGUF file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from burnish.data.pretrained import load_pretrained
from burnish.exporting import hub
from burnish.exporting.export import export_adapter, export_model
from burnish.exporting.gguf import require_supported, write_gguf
from burnish.exporting.gguf_quantization import require_quantizer
from burnish.exporting.gguf_vocabulary import read_vocabulary
from burnish.exporting.model_card import SIGNATURE
from burnish.exporting.modelfile import render_modelfile
from burnish.exporting.precision import select_export_dtype
from burnish.exporting.weights import CheckpointWeights
from burnish.recipe import Recipe
from burnish.recipe.commands import ExportOptions
from burnish.run.checkpoint import Checkpoint
from burnish.run.directory import Run
from burnish.run.retention import lease_checkpoint
from burnish.utils import files, terminal
from burnish.utils.errors import UserError


@dataclass(frozen=True)
class _ExportSource:
    run: Run
    checkpoint: Checkpoint | None  # None if the source is an exported model.
    directory: Path  # The exported model, or the checkpoint's metadata directory.


@contextmanager
def _open_source(name: str, options: ExportOptions) -> Iterator[_ExportSource]:
    path = Path(name).expanduser()
    run = Run(path)
    if (path / "config.json").exists() and options.format == "gguf":
        yield _ExportSource(Run(path.parent), None, path)
    elif run.model and not (options.checkpoint or run.checkpoints):
        if options.format == "hf" and (
            options.to or not options.push or options.changes_weight_files
        ):
            raise UserError(f"{path} has no checkpoint to export from. Its model is {run.model}.")
        yield _ExportSource(run, None, run.model)
    else:
        with lease_checkpoint(path, options.checkpoint) as checkpoint:
            yield _ExportSource(
                run if run.read_state() else Run(checkpoint.path.parent.parent),
                checkpoint,
                checkpoint.metadata_directory,
            )


def run_export(name: str, options: ExportOptions, is_intermediate: bool = False) -> Path | None:
    """Export `name`. With `is_intermediate`, the run's next upload replaces this upload."""
    require_quantizer(options.precision)
    with _open_source(name, options) as source:
        return _export_source(source, options, is_intermediate)


def _export_source(
    source: _ExportSource, options: ExportOptions, is_intermediate: bool
) -> Path | None:
    run, checkpoint, is_gguf = source.run, source.checkpoint, options.format == "gguf"
    recipe = None
    if checkpoint:
        recipe = checkpoint.recipe
    elif run.read_state():
        recipe = run.recipe
    settings: Any = options.get_export_settings(recipe)
    if is_gguf:
        require_supported(_read_config(source.directory))
    if recipe and recipe.method == "full" and not settings.merge:
        raise UserError("This run trained all weights, so it has no adapter to export.")
    if options.original and not (recipe and recipe.quantize != "none"):
        raise UserError("--original is for runs on quantized weights; this run has quantize: none.")
    step_name = f"step-{checkpoint.step:06d}" if checkpoint else "model"
    default_name = step_name
    if not settings.merge:
        default_name += "-adapter"
    if options.original:
        default_name += "-original"
    if options.precision:
        default_name += f"-{options.precision}"
    if is_gguf:
        default_name += ".gguf"
    output_path = Path(options.to) if options.to else run.path / "exports" / default_name
    if is_gguf and output_path.suffix != ".gguf":
        if output_path.suffix[1:].isalpha() and not output_path.is_dir():
            raise UserError(f"{output_path} should be a directory, or end in .gguf.")
        output_path /= default_name
    has_local_output = bool(options.to or not options.push)
    if (
        has_local_output
        and output_path.exists()
        and (output_path.is_file() or any(output_path.iterdir()))
    ):
        raise UserError(
            f"{output_path} exists already. Remove it, or choose another path with --to."
        )
    uploader = hub.get_uploader(run, checkpoint)
    if settings.push:
        hub.require_access(settings, uploader, [output_path.name, "Modelfile"] if is_gguf else None)

    with (
        files.translate_write_errors(output_path.parent),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        output_path = (
            output_path.resolve() if has_local_output else Path(temporary_directory, default_name)
        )
        directory = Path(temporary_directory, "model") if is_gguf else output_path
        weights = (
            CheckpointWeights(checkpoint, options.trust_remote_code, options.original)
            if checkpoint
            else None
        )
        if not weights:
            directory = source.directory
        elif settings.merge:
            export_model(weights, directory, settings)
        else:
            export_adapter(weights, directory, verify_outputs=True)
        if is_gguf:
            precision = _select_gguf_precision(options, recipe, weights, directory)
            write_gguf(
                directory,
                output_path,
                precision,
                recipe.system if recipe else None,
                bool(settings.push),
            )
        if has_local_output:
            terminal.print_message(f"Saved {output_path}")
        if settings.push:
            contents = (
                _get_gguf_contents(directory, output_path)
                if is_gguf
                else hub.read_public_contents(directory)
            )
            hub.upload_contents(
                contents, settings, uploader, f"Upload {step_name}", is_intermediate
            )
    return output_path if has_local_output else None


def _select_gguf_precision(
    options: ExportOptions,
    recipe: Recipe | None,
    weights: CheckpointWeights | None,
    directory: Path,
) -> str:
    precision = options.precision or (recipe.save_precision if recipe else "auto")
    if precision not in ("auto", "fp16"):
        return precision
    if weights:
        return "bf16" if select_export_dtype(weights, torch.bfloat16) == torch.bfloat16 else "fp32"
    card_path = directory / "README.md"
    is_burnish_export = card_path.exists() and SIGNATURE.encode() in card_path.read_bytes()
    if is_burnish_export and _read_config(directory).dtype == torch.float32:
        terminal.print_message(
            "Saving in float32, like the model. --precision bf16 halves the size."
        )
        return "fp32"
    return "bf16"


def _get_gguf_contents(directory: Path, gguf_path: Path) -> hub.RepoContents:
    """The uploaded Modelfile has no system prompt."""
    vocabulary = read_vocabulary(directory, _read_config(directory))
    modelfile = render_modelfile(gguf_path, vocabulary, system=None)
    return {gguf_path.name: gguf_path, "Modelfile": modelfile.encode()}


def _read_config(directory: Path) -> Any:
    return load_pretrained(transformers.AutoConfig, str(directory), False, "model")
