"""Which GPU kernels a run uses, and their tile sizes. Imports no Triton."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from burnish.utils.errors import UserError, format_suggestion

TRITON_KERNELS = frozenset(
    {"tree_attention", "cross_entropy", "rms_norm", "rotary", "activation", "weight_copy"}
)
ALL_KERNELS = TRITON_KERNELS | {
    "gradient_accumulation",
    "flash_attention",
    "cuda_graphs",
    "delta_rule",
    "grouped_matmul",
}
MAX_HEAD_DIM = 256  # Of both attention kernels.
# Together they replace everything that `torch.compile` would otherwise fuse.
FUSED_KERNELS = frozenset({"cross_entropy", "rms_norm", "rotary", "activation"})
CONSUMER_SHARED_MEMORY_BYTES = 99 * 1024


class Tile(NamedTuple):
    query_count: int
    key_count: int
    warp_count: int
    stage_count: int


class AttentionTiles(NamedTuple):
    forward: Tile
    query_backward: Tile
    key_backward: Tile


@dataclass(frozen=True)
class KernelConfig:
    """An operation whose kernel is not in `names` runs in its portable form."""

    names: frozenset[str] = frozenset()
    tiles: AttentionTiles | None = None  # None selects the first candidates.

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def exclude(self, names: Collection[str]) -> "KernelConfig":
        remaining = self.names.difference(names)
        if "tree_attention" not in remaining:  # A graph cannot hold a mask that the host builds.
            remaining -= {"cuda_graphs"}
        return replace(self, names=remaining)

    def to_json(self) -> dict[str, Any]:
        tiles = [list(tile) for tile in self.tiles] if self.tiles else None
        return {"names": sorted(self.names), "tiles": tiles}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "KernelConfig":
        tiles = AttentionTiles(*map(Tile._make, stored["tiles"])) if stored["tiles"] else None
        return KernelConfig(frozenset(stored["names"]), tiles)


def is_interpreted() -> bool:
    """Whether Triton's interpreter runs the kernels, which is how they are tested on a CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def get_disabled_kernels() -> frozenset[str]:
    value = os.environ.get("BURNISH_DISABLE_KERNELS", "")
    names = frozenset(value.lower().replace(",", " ").split())
    if unknown := names - ALL_KERNELS - {"all"}:
        hint = format_suggestion(min(unknown), ALL_KERNELS)
        raise UserError(
            f"BURNISH_DISABLE_KERNELS has the unknown name {min(unknown)!r}.{hint} "
            f"Valid names: all, {', '.join(sorted(ALL_KERNELS))}."
        )
    return ALL_KERNELS if "all" in names else names


def get_device_kernels(dtype: torch.dtype, device: torch.device) -> frozenset[str]:
    """The kernels that `device` can run with matmuls in `dtype`, and that are not disabled."""
    names = ALL_KERNELS - get_disabled_kernels()
    # The interpreter computes in NumPy, which has no bf16.
    if device.type == "cpu" and is_interpreted() and dtype != torch.bfloat16:
        return names - {"flash_attention", "cuda_graphs", "delta_rule"}
    if device.type != "cuda":
        return frozenset()
    if not torch.cuda.is_available():  # A plan for another machine assumes a recent GPU.
        capability = 8, 0
    else:
        capability = torch.cuda.get_device_capability(device)
        if not find_spec("triton") or capability < (7, 0) or is_interpreted():
            names -= TRITON_KERNELS | {"delta_rule"}
        if not torch.backends.cuda.is_flash_attention_available():
            names -= {"flash_attention"}
    if capability < (8, 0) or dtype == torch.float32:
        names -= {"tree_attention", "flash_attention", "delta_rule", "grouped_matmul"}
    if not find_spec("fla"):
        names -= {"delta_rule"}
    return names


def get_shared_memory_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return CONSUMER_SHARED_MEMORY_BYTES
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def get_tile_candidates(head_dim: int, shared_memory_bytes: int) -> list[AttentionTiles]:
    """Tiles that fit `shared_memory_bytes`. Each kernel's tile is timed and chosen separately."""
    if shared_memory_bytes < 200 * 1024:
        if head_dim > 128:
            return [AttentionTiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2))]
        return [
            AttentionTiles(Tile(128, 64, 8, 2), Tile(64, 64, 4, 2), Tile(32, 64, 4, 2)),
            AttentionTiles(Tile(64, 64, 4, 2), Tile(128, 32, 8, 2), Tile(32, 128, 8, 2)),
        ]
    if head_dim > 128:
        return [AttentionTiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 8, 2))]
    return [
        AttentionTiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
        AttentionTiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 2)),
    ]
