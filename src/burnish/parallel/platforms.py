"""Check that the torch build and the device type support multi-process training."""

import torch
from torch import distributed

from burnish.kernels.device import get_device_count, resolve_device_type
from burnish.kernels.profiles import get_device_profile
from burnish.recipe import Recipe
from burnish.utils.errors import UserError


def select_device_count(recipe: Recipe) -> int | None:
    """Return `recipe.devices`, or else the GPU count if collectives work. None means one device."""
    if not distributed.is_available():
        raise UserError(
            f"This build of torch ({torch.__version__}) has no torch.distributed, which writes "
            "Burnish's checkpoints. ROCm's Windows build is one such: use Linux or WSL."
        )
    backend = get_device_profile(
        torch.device(resolve_device_type(recipe.device))
    ).distributed_backend
    limitation = None
    if backend is None:
        limitation = "Processes cannot exchange MPS tensors. Set devices to 1, or device to cpu."
    elif backend == "nccl" and not distributed.is_nccl_available():
        limitation = "This build of torch has no NCCL, as on Windows. Set devices to 1, or use WSL."
    if limitation and (recipe.devices or 1) > 1:
        raise UserError(f"Cannot train on {recipe.devices} devices. {limitation}")
    if recipe.devices or limitation or get_device_count(recipe.device) < 2:
        return recipe.devices
    return get_device_count(recipe.device)
