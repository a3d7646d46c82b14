"""Linear layers that share an input, run as one matmul together with their adapters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from burnish.kernels.backend import plan_weight_copies
from burnish.kernels.cuda.config import KernelConfig
from burnish.model.adapters import is_dora
from burnish.model.placement import Placement
from burnish.model.projection.base import Projection
from burnish.model.projection.lora import ExtendedLoRAProjection, Int8Projection, LoRAProjection
from burnish.model.projection.trainable import MergedProjection, TrainableProjection

__all__ = [
    "Projection",
    "create_projection",
    "plan_refresh",
    "replace_forward",
    "use_training_kernels",
]


def create_projection(
    layers: Sequence[Any], placement: Placement, inert_bias_mask: Tensor | None = None
) -> Projection:
    """Select the `Projection` subclass for `layers`.

    The bias entries in `inert_bias_mask` have no effect on the model's output, and are zeroed.
    """
    adapters = [layer for layer in layers if isinstance(layer, BaseTunerLayer)]
    base_layers = [getattr(layer, "base_layer", layer) for layer in layers]
    is_quantized = all(hasattr(layer, "codes") for layer in base_layers)
    projection_class = TrainableProjection if layers[0].weight.requires_grad else Projection
    if any(is_dora(adapter) or not isinstance(adapter, LoraLayer) for adapter in adapters):
        projection_class = MergedProjection
    elif adapters and placement.uses_int8_matmul and is_quantized:
        projection_class = Int8Projection
    elif adapters:
        total_rank = sum(layer.r["default"] for layer in layers if isinstance(layer, LoraLayer))
        fits_padding = total_rank <= placement.row_padding
        projection_class = ExtendedLoRAProjection if fits_padding else LoRAProjection
    return projection_class(layers, placement, inert_bias_mask=inert_bias_mask)


def replace_forward(layer: Any, placement: Placement) -> Projection:
    """Run `layer` as a projection when Hugging Face's code calls it."""
    projection = create_projection([layer], placement)
    layer.forward = partial(_apply_projection, projection)
    return projection


def _apply_projection(projection: Projection, x: Tensor) -> Tensor:
    y = projection(x.reshape(-1, x.shape[-1]).to(projection.dtype))
    # Some models change the result in place, which a view of a custom function's output forbids.
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], y.shape[-1]))


@contextmanager
def use_training_kernels(projections: Sequence[Projection]) -> Iterator[None]:
    """Inside it, a pass without gradients has the same arithmetic as one with them."""
    for projection in projections:
        projection.uses_training_kernels = True
    try:
        yield
    finally:
        for projection in projections:
            projection.uses_training_kernels = False


def plan_refresh(projections: Sequence[Projection], kernels: KernelConfig) -> Callable[[], None]:
    """Return a function that updates all working copies in place.

    The parameters' storage must not be reallocated afterwards.
    """
    copies = [copy for projection in projections for copy in projection.get_weight_copies()]
    copy_weights = plan_weight_copies(copies, kernels)

    def refresh_weights() -> None:
        copy_weights()
        for projection in projections:
            projection.refresh_derived_weights()

    return refresh_weights
