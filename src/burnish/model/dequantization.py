"""Load MXFP4 and FP8 checkpoints as bf16 models, with transformers' `dequantize=True`."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from burnish.data.pretrained import find_pretrained_file, load_pretrained
from burnish.kernels import memory
from burnish.model.config import create_meta_model, get_config_to_dequantize, get_model_class
from burnish.utils.errors import UserError
from burnish.utils.terminal import format_bytes, print_message

_CONFIG_CLASS_NAMES = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_FP8_SCALE_NAMES = "weight_scale_inv", "scale", "qscale_weight"  # Those that transformers reads.
_TEMPORARY_COPY_COUNT = 4  # Dequantizing a tensor temporarily takes this multiple of its size.


def load_dequantized_model(
    name: str,
    trust_remote_code: bool,
    model_config: Any,
    memory_limit: int | None = None,
    /,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """Return the bf16 model and its loading info. `options` are passed to `from_pretrained`."""
    quantization_config = get_config_to_dequantize(model_config)
    assert quantization_config
    config_class = getattr(transformers, _CONFIG_CLASS_NAMES[quantization_config["quant_method"]])
    options["quantization_config"] = config_class(dequantize=True)
    options |= {"dtype": torch.bfloat16, "output_loading_info": True}
    meta_model = create_meta_model(model_config)
    with ExitStack() as stack:
        # Otherwise, transformers' threads read and cast all tensors ahead of their conversion.
        stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        if options.get("device_map") in (None, "cpu") and (
            directory := _select_offload_directory(name, meta_model, memory_limit)
        ):
            stack.enter_context(_offload_new_parameters(directory))
        model, loading_info = load_pretrained(
            get_model_class(model_config), name, trust_remote_code, "weights of", **options
        )
    if quantization_config["quant_method"] == "fp8":
        block_shape = quantization_config.get("weight_block_size")
        _require_supported_scales(name, options.get("revision"), block_shape)
        _require_applied_scales(name, model, loading_info)
    # transformers 5.17 does not compare the shapes of a quantized checkpoint.
    expected_tensors = meta_model.state_dict()
    loading_info["mismatched_keys"] = set(loading_info["mismatched_keys"]) | {
        (key, tensor.shape, expected_tensors[key].shape)
        for key, tensor in model.state_dict().items()
        if key in expected_tensors and tensor.shape != expected_tensors[key].shape
    }
    _remove_quantizer_state(model)
    return model, loading_info


def _remove_quantizer_state(model: Any) -> None:
    vars(model).pop("_weight_conversions", None)  # With them, `save_pretrained` quantizes again.
    for config in (model.config, model.config.get_text_config(decoder=True)):
        # transformers 5.17 overrides the class's parallelism plans with ones that name the scales.
        for key in ("quantization_config", "base_model_tp_plan", "base_model_ep_plan"):
            vars(config).pop(key, None)


def _select_offload_directory(name: str, meta_model: Any, memory_limit: int | None) -> Path | None:
    """Return the directory for the bf16 weights, or None to keep them in host memory."""
    sizes = [parameter.numel() * torch.bfloat16.itemsize for parameter in meta_model.parameters()]
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each loads the whole model.
    weight_bytes = process_count * sum(sizes)
    temporary_bytes = process_count * _TEMPORARY_COPY_COUNT * max(sizes)
    free_bytes = memory.get_free_bytes(torch.device("cpu"))
    budget_bytes = min(free_bytes, process_count * (memory_limit or free_bytes))
    # The other half is for the copies that training and exporting make.
    if weight_bytes + temporary_bytes <= budget_bytes / 2:
        return None
    # The system's temporary directory is often a tmpfs, which is in memory.
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "burnish")
    free_disk_bytes = _get_free_disk_bytes(directory)
    if weight_bytes <= free_disk_bytes and temporary_bytes <= free_bytes:
        print_message(f"Dequantizing to {format_bytes(weight_bytes)} of files in {directory}.")
        return directory
    if weight_bytes + temporary_bytes <= free_bytes:
        return None
    processes = f" in {process_count} processes" if process_count > 1 else ""
    raise UserError(
        f"Dequantizing {name} to bf16{processes} needs {format_bytes(temporary_bytes)} of host "
        f"memory, and another {format_bytes(weight_bytes)} in memory or on disk. "
        f"{format_bytes(free_bytes)} of memory is free, and {format_bytes(free_disk_bytes)} in "
        f"{directory}. Free more, set XDG_CACHE_HOME to a larger disk, or use a bf16 checkpoint."
    )


def _get_free_disk_bytes(directory: Path) -> int:
    """Create `directory`. Returns 0 if it is not writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return 0
    return shutil.disk_usage(directory).free if os.access(directory, os.W_OK) else 0


@contextmanager
def _offload_new_parameters(directory: Path) -> Iterator[None]:
    """Move each parameter that a module receives to a memory-mapped file in `directory`.

    The file is unlinked at once, so its space is freed with the tensor, or if the process dies.
    """
    mapped_addresses = set()  # A tied weight is registered twice.

    def offload_parameter(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if not (parameter.is_cpu and parameter.numel()) or parameter.data_ptr() in mapped_addresses:
            return
        with tempfile.NamedTemporaryFile(dir=directory, prefix="dequantized-") as file:
            file.write(parameter.detach().flatten().view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, False, parameter.numel(), dtype=parameter.dtype)
        parameter.data = mapped.view(parameter.shape)
        mapped_addresses.add(parameter.data_ptr())

    with register_module_parameter_registration_hook(offload_parameter):
        yield


def _read_tensor_headers(name: str, revision: str | None) -> dict[str, tuple[str, list[int]]]:
    """Return the safetensors dtype and the shape of each tensor in the checkpoint."""
    file_names = {"model.safetensors"}
    if index_path := find_pretrained_file(name, revision, "model.safetensors.index.json"):
        file_names = set(json.loads(index_path.read_bytes())["weight_map"].values())
    headers = {}
    for file_name in file_names:
        if path := find_pretrained_file(name, revision, file_name):
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    tensor = file.get_slice(key)
                    headers[key] = tensor.get_dtype(), tensor.get_shape()
    return headers


def _require_supported_scales(
    name: str, revision: str | None, block_shape: list[int] | None
) -> None:
    """Reject the FP8 layouts that transformers loads with wrong values and no error."""
    headers = _read_tensor_headers(name, revision)
    for key, (dtype, shape) in sorted(headers.items()):
        module_name, _, tensor_name = key.rpartition(".")
        if tensor_name != "weight" or not dtype.startswith("F8"):
            continue
        if not any(f"{module_name}.{scale_name}" in headers for scale_name in _FP8_SCALE_NAMES):
            raise _create_layout_error(name, f"{key} has no weight_scale_inv")
        # transformers divides a dimension into equal blocks, so the last one cannot be partial.
        for size, block_size in zip(shape[-2:], block_shape or (), strict=False):
            if size > block_size and size % block_size:
                raise _create_layout_error(
                    name, f"the shape {shape} of {key} is not a multiple of {block_shape}"
                )


def _require_applied_scales(name: str, model: Any, loading_info: dict[str, Any]) -> None:
    module_names = dict(model.named_modules())
    for key in sorted(loading_info["unexpected_keys"]):
        module_name, _, tensor_name = key.rpartition(".")
        is_weight_scale = tensor_name.endswith(("_scale_inv", "proj_scale", "weight_scale"))
        if is_weight_scale and module_name in module_names:
            raise _create_layout_error(name, f"{key} is not applied")


def _create_layout_error(name: str, cause: str) -> UserError:
    return UserError(
        f"{name} is quantized by fp8 in a layout that transformers cannot dequantize: {cause}. "
        "Use the unquantized model."
    )
