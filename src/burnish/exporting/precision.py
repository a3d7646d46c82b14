"""Whether an export may be rounded to 16 bits. The same rule applies to all formats."""

import copy
from functools import lru_cache

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from burnish.data.sample import TokenSequence
from burnish.exporting.verify import compute_loss
from burnish.exporting.weights import CheckpointWeights
from burnish.model.config import get_model_class
from burnish.run.probe import read_probe
from burnish.utils import terminal

_NEGLIGIBLE_FRACTION = 0.1  # Of the change from training, in the weights or else in the loss.
_MAX_LOSS_ERROR = 0.01


def select_export_dtype(weights: CheckpointWeights, preferred: torch.dtype) -> torch.dtype:
    """Return `preferred`, or fp32 if rounding to it changes the loss on the training sample."""
    if preferred == torch.float32:
        return preferred
    weight_error = weights.compute_rounding_error(preferred)
    if weight_error <= _NEGLIGIBLE_FRACTION:
        return preferred
    probe = read_probe(weights.checkpoint)
    reason = f"would err by {weight_error:.0%} of the update"
    if probe.is_training_data:
        exact_loss, rounded_loss = (
            _compute_rounded_loss(weights, probe.sequences, dtype)
            for dtype in (torch.float32, preferred)
        )
        tolerance = _MAX_LOSS_ERROR
        if probe.loss_change is not None:
            tolerance = min(tolerance, _NEGLIGIBLE_FRACTION * probe.loss_change)
        if abs(rounded_loss - exact_loss) <= tolerance:
            return preferred
        reason = f"would change the loss on a sample by {rounded_loss - exact_loss:+.2g}"
    terminal.print_message(f"Saving in float32: {str(preferred).removeprefix('torch.')} {reason}.")
    return torch.float32


def _compute_rounded_loss(
    weights: CheckpointWeights, sequences: list[TokenSequence], dtype: torch.dtype
) -> float:
    """Run a meta-device model, reading each weight and rounding it to `dtype` when it is used."""
    with init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        model = get_model_class(weights.config).from_config(
            copy.deepcopy(weights.config),
            dtype=torch.float32,
            trust_remote_code=weights.recipe.trust_remote_code,
        )
    for name, buffer in model.named_buffers():
        if name in weights.meta_tensors:
            buffer.copy_(weights.read_weights([name], dtype)[name])
    names = {
        parameter: weights.stored_names[name]
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }

    @lru_cache(1)
    def read_weight(name: str) -> Tensor:
        return weights.read_weights([name], dtype)[name].float()

    def get_weight(parameter: nn.Parameter) -> Tensor:
        return read_weight(names[parameter])

    return compute_loss(model, sequences, get_weight)
