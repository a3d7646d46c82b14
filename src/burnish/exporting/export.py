"""Save a checkpoint's model or adapter, and verify it by loading it back."""

import json
import shutil
from pathlib import Path

import peft
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from burnish.exporting.model_card import create_model_card
from burnish.exporting.precision import select_export_dtype
from burnish.exporting.verify import (
    compare_outputs,
    compare_weights,
    compute_checksum,
    require_valid_values,
)
from burnish.exporting.weights import CheckpointWeights
from burnish.kernels import memory
from burnish.kernels.device import DTYPES
from burnish.model.saved_model import load_hf_model, load_saved_model
from burnish.recipe import ExportSettings, parse_byte_size
from burnish.utils import files
from burnish.utils.errors import TrainingError


def export_model(
    weights: CheckpointWeights, output_directory: Path, settings: ExportSettings
) -> None:
    """Export the merged model, with only one shard in memory at a time."""
    dtype, max_shard_bytes = _resolve_dtype(weights, settings), parse_byte_size(settings.shard_size)
    if weights.recipe.memory:
        used_bytes = memory.get_used_bytes(torch.device("cpu"))
        free_bytes = parse_byte_size(weights.recipe.memory) - used_bytes
        max_shard_bytes = min(max_shard_bytes, max(free_bytes // 2, 2**26))
    split = split_state_dict_into_shards_factory(
        weights.meta_tensors,
        get_storage_size=lambda tensor: tensor.numel() * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    with files.write_atomically(output_directory) as directory:
        shutil.copytree(weights.checkpoint.metadata_directory, directory)
        (directory / "README.md").write_text(
            create_model_card(weights.checkpoint, True), encoding="utf-8"
        )
        sub_configs = map(vars(weights.config).get, weights.config.sub_configs)
        for config in (weights.config, *filter(None, sub_configs)):
            config.dtype = dtype
        weights.config.save_pretrained(directory)
        checksums: dict[str, tuple[torch.dtype, int]] = {}
        weight_map: dict[str, str] = {}
        for file_name, names in split.filename_to_tensors.items():
            tensors = weights.read_weights(names, dtype)
            for name, tensor in tensors.items():
                require_valid_values(name, tensor)
                checksums[name] = compute_checksum(tensor)
            # Other tools expect the published names, which transformers may change on loading.
            tensors = revert_weight_conversion(weights.meta_model, tensors)
            save_file(
                {name: tensor.contiguous() for name, tensor in tensors.items()},
                directory / file_name,
                {"format": "pt"},
            )
            weight_map |= dict.fromkeys(tensors, file_name)
            del tensors
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": weight_map}
            (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        memory.release_memory()
        trust_remote_code = weights.recipe.trust_remote_code
        model, loading_info = load_hf_model(
            str(directory), trust_remote_code, output_loading_info=True
        )
        compare_weights(model, loading_info, checksums)
        is_mismatch_expected = weights.uses_unquantized_base or (
            settings.save_precision != "auto" and dtype != torch.float32
        )
        compare_outputs(model, weights.checkpoint, dtype == torch.float32, is_mismatch_expected)


def _resolve_dtype(weights: CheckpointWeights, settings: ExportSettings) -> torch.dtype:
    if settings.save_precision != "auto":
        return DTYPES[settings.save_precision]
    return select_export_dtype(weights, weights.config.dtype or torch.float32)


def export_adapter(
    weights: CheckpointWeights, output_directory: Path, verify_outputs: bool
) -> None:
    """With `verify_outputs`, also load the adapter onto its base model and check its loss."""
    assert weights.loaded_model
    peft_model, checkpoint = weights.loaded_model.peft_model, weights.checkpoint
    adapter_config = peft_model.peft_config["default"]
    adapter_config.base_model_name_or_path = weights.recipe.model
    adapter_config.revision = weights.recipe.revision
    with files.write_atomically(output_directory) as directory:
        shutil.copytree(checkpoint.metadata_directory, directory)
        (directory / "config.json").unlink()
        peft_model.save_pretrained(directory, save_embedding_layers=False)
        (directory / "README.md").write_text(create_model_card(checkpoint, False), encoding="utf-8")
        actual = peft.load_peft_weights(str(directory), "cpu")
        expected = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False)
        for name, tensor in expected.items():
            if name not in actual or not torch.equal(tensor, actual[name]):
                raise TrainingError(f"The saved adapter does not load back with the same {name}.")
        if verify_outputs:
            model = load_saved_model(str(directory), weights.recipe.trust_remote_code)[0]
            compare_outputs(
                model,
                checkpoint,
                is_fp32=False,
                is_mismatch_expected=weights.recipe.quantize != "none",
            )
