"""Read a model directory's tensors one at a time, under the names that the loaded model uses."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from burnish.utils.errors import UserError, summarize_error


@dataclass(frozen=True)
class _StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)


class StoredWeights:
    """Files use the published names, where fused experts may be one tensor per expert."""

    def __init__(self, directory: Path, meta_model: Any) -> None:
        self._directory = directory
        self._whole_tensors: dict[str, _StoredTensor] = {}
        # For each fused parameter and each projection in it (gate, then up), the experts in order.
        self._expert_tensors: dict[str, dict[int, list[_StoredTensor]]] = defaultdict(dict)
        meta_tensors = meta_model.state_dict()
        conversions = get_model_conversion_mapping(meta_model)
        renamings = [c for c in conversions if isinstance(c, core_model_loading.WeightRenaming)]
        converters = [c for c in conversions if isinstance(c, core_model_loading.WeightConverter)]
        projection_indices = {
            pattern: index
            for converter in converters
            for index, pattern in enumerate(converter.source_patterns)
        }
        for tensor in _list_stored_tensors(directory):
            name, pattern = core_model_loading.rename_source_key(
                tensor.name, renamings, converters, meta_model.base_model_prefix, meta_tensors
            )
            if name not in meta_tensors:
                self._whole_tensors[tensor.name] = tensor
            elif pattern is None:
                self._whole_tensors[name] = tensor
            else:
                projections = self._expert_tensors[name]
                projections.setdefault(projection_indices[pattern], []).append(tensor)

    def __contains__(self, name: str) -> bool:
        return name in self._whole_tensors or name in self._expert_tensors

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if self._get_shape(name) != shape:
            raise UserError(
                f"The safetensors files in {self._directory} have no {name} of shape {shape}."
            )

    def read_tensor(self, name: str) -> Tensor:
        if name in self._whole_tensors:
            return self._whole_tensors[name].read()
        projections = [experts for _, experts in sorted(self._expert_tensors[name].items())]
        fused = None
        for index, tensors in enumerate(zip(*projections, strict=True)):
            expert = torch.cat([tensor.read() for tensor in tensors])
            if fused is None:
                fused = expert.new_empty(len(projections[0]), *expert.shape)
            fused[index] = expert
        assert fused is not None
        return fused

    def _get_shape(self, name: str) -> tuple[int, ...] | None:
        if name in self._whole_tensors:
            return self._whole_tensors[name].shape
        projections = self._expert_tensors.get(name, {}).values()
        shapes = {(len(experts), *tensor.shape) for experts in projections for tensor in experts}
        if len(shapes) != 1:
            return None
        expert_count, row_count, *other_sizes = shapes.pop()
        return expert_count, row_count * len(projections), *other_sizes


def _list_stored_tensors(directory: Path) -> list[_StoredTensor]:
    """Return the tensors sorted by name, with numbers compared by value."""
    tensors = []
    unsharded_paths = [*directory.glob("model.safetensors")]
    for path in unsharded_paths or directory.glob("model-*-of-*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                for name in names:
                    shape = tuple(file.get_slice(name).get_shape())
                    tensors.append(_StoredTensor(path, name, shape))
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {summarize_error(error)}") from None
    return sorted(tensors, key=lambda tensor: core_model_loading.dot_natural_key(tensor.name))
