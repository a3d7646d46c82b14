"""What the memory estimate and the planner know about a job."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from burnish.data.dataset import PreparedDataset
from burnish.kernels.cuda.config import ALL_KERNELS, get_device_kernels
from burnish.kernels.device import DTYPES
from burnish.kernels.portable.attention import KEY_MULTIPLE, MAX_SAVED_KEY_COUNT
from burnish.kernels.portable.linear import prefers_onednn
from burnish.kernels.profiles import DeviceProfile, get_device_profile
from burnish.model.runner_config import RunnerConfig
from burnish.recipe import ModelOptions


@dataclass(frozen=True)
class DataStatistics:
    max_length: int  # The tokens that the largest sample computes: both answers of a pair.
    median_length: int
    tokens_per_step: float
    trained_fraction: float = 1.0
    # The attention weights that tiled attention saves for each head, as a mean over the tokens.
    saved_attention_width: float = 0.0

    @staticmethod
    def from_dataset(dataset: PreparedDataset, shares_prefixes: bool = False) -> "DataStatistics":
        def count_tokens(index: np.ndarray) -> np.ndarray:
            if shares_prefixes:
                return index["distinct_length"].astype(float)
            return (index["max_length"] * index["labeled_count"].clip(1)).astype(float)

        lengths, widths = count_tokens(dataset.index), dataset.index["max_length"]
        saved_widths = np.where(widths <= MAX_SAVED_KEY_COUNT, widths + KEY_MULTIPLE, 0)
        return DataStatistics(
            int(np.r_[lengths, count_tokens(dataset.eval_index)].max()),
            int(np.median(lengths)),
            dataset.tokens_per_step * float(lengths.sum() / dataset.index["length"].sum()),
            float(dataset.index["trained"].sum() / lengths.sum()),
            float((lengths * saved_widths).sum() / lengths.sum()),
        )


@dataclass(frozen=True)
class ParallelDims:
    strategy: str = "ddp"
    replica_count: int = 1
    partition_count: int = 1  # The shards or stages that one replica is divided into.

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "kind": self.strategy,
            "replicas": self.replica_count,
            "parts": self.partition_count,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "ParallelDims":
        return ParallelDims(stored["kind"], stored["replicas"], stored["parts"])

    def __str__(self) -> str:
        is_replicated = self.replica_count > 1
        if self.strategy == "ddp":
            return f"ddp on {self.replica_count} processes" if is_replicated else "one process"
        unit = "shards" if self.strategy == "fsdp" else "stages"
        text = f"{self.strategy} in {self.partition_count} {unit}"
        return f"{text}, {self.replica_count} replicas" if is_replicated else text


@dataclass(frozen=True)
class PlanInputs:
    model: Any  # On the meta device, with its adapters.
    options: ModelOptions
    statistics: DataStatistics
    runner_config: RunnerConfig
    dtype: torch.dtype
    device: torch.device
    process_bytes: float  # What the process holds already.
    # How the log-probabilities of the model from before training are computed, if they are needed.
    reference_source: Literal["disabled adapters", "initial weights", "stored scores"] | None = None
    frozen_inputs: "PlanInputs | None" = None  # Those of a teacher or a named reference.
    is_distilling: bool = False

    @property
    def profile(self) -> DeviceProfile:
        return get_device_profile(self.device)

    @cached_property
    def packs_weights(self) -> bool:
        """A second copy of the frozen weights gains 3%, which pays only for a small model."""
        model_bytes = sum(p.numel() for p in self.model.parameters()) * self.dtype.itemsize
        return model_bytes < 4e8 and prefers_onednn(self.dtype, self.device)

    def replace_precision(self, precision: str) -> "PlanInputs":
        unsupported = ALL_KERNELS - get_device_kernels(DTYPES[precision], self.device)
        return replace(
            self,
            options=replace(self.options, precision=precision),
            dtype=DTYPES[precision],
            runner_config=self.runner_config.exclude_kernels(unsupported),
            frozen_inputs=self.frozen_inputs and self.frozen_inputs.replace_precision(precision),
        )
