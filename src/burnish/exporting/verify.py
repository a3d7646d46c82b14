"""Compare a model that was loaded back with the trained model."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from burnish.data.sample import TokenSequence
from burnish.kernels.memory import evict_pages
from burnish.model.hf_runner import create_hf_inputs
from burnish.run.checkpoint import Checkpoint
from burnish.run.probe import read_probe
from burnish.utils import terminal
from burnish.utils.errors import TrainingError


def compute_checksum(tensor: Tensor) -> tuple[torch.dtype, int]:
    return tensor.dtype, zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def require_valid_values(name: str, tensor: Tensor) -> None:
    """The loss cannot reveal NaNs in a tensor that text does not use, such as a vision tower's.

    Some models store infinite clipping bounds, so infinity is an error only as fp16's overflow.
    """
    if tensor.isnan().any() or (tensor.dtype == torch.float16 and tensor.isinf().any()):
        raise TrainingError(
            f"The model's {name} is not finite in {str(tensor.dtype).removeprefix('torch.')}, so "
            "it is not saved. Its checkpoint is intact."
        )


def compare_weights(
    model: Any, loading_info: dict[str, Any], checksums: dict[str, tuple[torch.dtype, int]]
) -> None:
    mismatched_names = [*loading_info["missing_keys"], *loading_info["unexpected_keys"]]
    state_dict = model.state_dict()
    for name, (dtype, checksum) in checksums.items():
        if compute_checksum(state_dict[name].to(dtype)) != (dtype, checksum):
            mismatched_names.append(name)
        evict_pages(state_dict[name])
    if mismatched_names:
        raise TrainingError(
            f"The saved model does not load back with the same {mismatched_names[0]}, so it is "
            "not kept. Its checkpoint is intact."
        )


class _WeightSubstitution(TorchFunctionMode):
    """Replaces each parameter while it is used, so that the full model is never in memory."""

    def __init__(self, get_weight: Callable[[nn.Parameter], Tensor]) -> None:
        super().__init__()
        self.get_weight = get_weight

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        used_weights = []

        def substitute_weight(weight: nn.Parameter) -> Tensor:
            used_weights.append(weight)
            return self.get_weight(weight)

        args, kwargs = tree_map_only(nn.Parameter, substitute_weight, (args, kwargs or {}))
        result = function(*args, **kwargs)
        for weight in used_weights:
            if not weight.is_meta:
                evict_pages(weight)
        return result


def _convert_to_fp32(weight: nn.Parameter) -> Tensor:
    return weight.float() if weight.is_floating_point() else weight


@torch.no_grad()
def compute_loss(
    model: Any,
    sequences: list[TokenSequence],
    get_weight: Callable[[nn.Parameter], Tensor] = _convert_to_fp32,
) -> float:
    inputs, loss_indices, targets = create_hf_inputs(model, sequences, torch.device("cpu"))
    with _WeightSubstitution(get_weight):
        logits = model.eval()(**inputs, use_cache=False).logits.flatten(0, 1)[loss_indices]
    return functional.cross_entropy(logits.float(), targets).item()


def compare_outputs(
    model: Any, checkpoint: Checkpoint, is_fp32: bool, is_mismatch_expected: bool
) -> None:
    """Check `model`'s loss on the probe. With `is_mismatch_expected`, only print a finite loss."""
    probe = read_probe(checkpoint)
    actual, expected = compute_loss(model, probe.sequences), probe.loss
    message = (
        f"On a sample, the saved model's loss is {actual:.4f}, "
        f"and the trained model's {expected:.4f}."
    )
    tolerance = 0.002 if is_fp32 and checkpoint.recipe.precision == "fp32" else 0.05
    if is_mismatch_expected and math.isfinite(actual):
        terminal.print_message(message)
    elif not abs(actual - expected) <= tolerance * (2 + expected):
        raise TrainingError(f"{message} So it is not kept. Its checkpoint is intact.")
