"""Write a model directory as one GGUF file, and verify it by reading it back."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers

from burnish.data.pretrained import load_pretrained
from burnish.exporting.gguf_families import GgufFamily, select_family
from burnish.exporting.gguf_fields import create_common_fields
from burnish.exporting.gguf_file import WeightSpec, find_first_difference, write_file
from burnish.exporting.gguf_quantization import quantize_file, require_quantizer
from burnish.exporting.gguf_vocabulary import read_vocabulary
from burnish.exporting.gguf_weights import create_weight_specs
from burnish.exporting.modelfile import (
    add_default_system,
    is_quotable,
    render_modelfile,
    select_modelfile_path,
)
from burnish.recipe.commands import K_QUANTS
from burnish.utils import files, terminal
from burnish.utils.errors import TrainingError, UserError


def require_supported(config: Any) -> None:
    select_family(config)
    if not find_spec("gguf"):
        raise UserError("Writing GGUF needs the gguf package. Install it with: pip install gguf")


def write_gguf(
    directory: Path,
    output_path: Path,
    precision: str,
    system: str | None = None,
    is_public: bool = False,
) -> Path:
    """Write `output_path` and an Ollama Modelfile with the prompt `system`; return the latter.

    `precision` is fp32, bf16, q8_0 or one of `K_QUANTS`. If the Modelfile cannot quote `system`,
    the GGUF file's template holds it, unless `is_public`.
    """
    require_quantizer(precision)
    config = load_pretrained(transformers.AutoConfig, str(directory), False, "model")
    require_supported(config)
    if output_path.is_dir():
        raise UserError(
            f"{output_path} is a directory. Name a file, such as {output_path / 'model.gguf'}."
        )
    family, vocabulary = select_family(config), read_vocabulary(directory, config)
    fields = (
        _create_model_fields(config.get_text_config(), family, precision)
        | {"general.name": output_path.stem}
        | vocabulary.fields
    )
    if system and not is_quotable(system):
        if is_public:
            terminal.print_warning(
                "Ollama may ignore this system prompt. Export without push to keep it."
            )
        else:
            for key in filter(lambda key: key.startswith("tokenizer.chat_template"), [*fields]):
                fields[key] = add_default_system(fields[key], system)
    is_k_quant = precision in K_QUANTS
    weights = create_weight_specs(directory, config, family, "bf16" if is_k_quant else precision)
    modelfile_text = render_modelfile(output_path, vocabulary, system)
    modelfile_path = select_modelfile_path(output_path, modelfile_text)

    with (
        files.write_atomically(modelfile_path) as partial_modelfile,
        files.write_atomically(output_path) as partial_gguf,
    ):
        if is_k_quant:
            _write_k_quant(partial_gguf, fields, weights, precision)
            weights = [
                weight if weight.ggml_type == "F32" else replace(weight, ggml_type=None)
                for weight in weights
            ]
        else:
            write_file(partial_gguf, fields, weights)
        if mismatched_name := find_first_difference(partial_gguf, fields, weights):
            raise TrainingError(
                f"{output_path} was not written: its {mismatched_name} reads back differently."
            )
        partial_modelfile.write_bytes(modelfile_text.encode())
    if config.get_text_config() is not config:
        terminal.print_message(
            f"{output_path.name} has only the text model of {config.model_type}."
        )
    return modelfile_path


def _write_k_quant(
    path: Path, fields: dict[str, Any], weights: list[WeightSpec], precision: str
) -> None:
    # The temporary directory may be in memory. A fixed name lets a retry replace a stale file.
    bf16_path = path.with_suffix(".bf16.partial")
    try:
        write_file(bf16_path, fields | {"general.file_type": _get_file_type("bf16")}, weights)
        quantize_file(bf16_path, path, precision)
    finally:
        files.remove_path(bf16_path)


def _get_file_type(precision: str) -> int:
    import gguf

    return int(
        gguf.LlamaFileType["ALL_F32" if precision == "fp32" else f"MOSTLY_{precision.upper()}"]
    )


def _create_model_fields(config: Any, family: GgufFamily, precision: str) -> dict[str, Any]:
    import gguf

    fields = create_common_fields(config)
    for create_fields in family.field_builders:
        fields |= create_fields(config)
    window = _get_sliding_window(config)
    if window and window < fields["context_length"] and "attention.sliding_window" not in fields:
        # llama.cpp gives this architecture no sliding window, so it matches only within one window.
        fields["context_length"] = window
        terminal.print_warning(
            f"The context is limited to the model's sliding window of {window:,} tokens."
        )
    return {
        "general.architecture": family.architecture,
        "general.file_type": _get_file_type(precision),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{family.architecture}.{key}": value for key, value in fields.items()},
    }


def _get_sliding_window(config: Any) -> int | None:
    """A model ignores the keys in config.json that its config class does not declare."""
    if not hasattr(type(config), "sliding_window"):
        return None
    if hasattr(type(config), "layer_types") and "sliding_attention" not in config.layer_types:
        return None
    return config.sliding_window
