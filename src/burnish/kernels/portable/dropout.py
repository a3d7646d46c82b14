"""Dropout. On a CPU, torch draws one random number at a time, which is slow."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEVEL_COUNT = 2**16  # The resolution of the dropout probability on a CPU.


def draw_seed() -> int:
    """Draw from torch's generator, which each step seeds and gradient checkpointing restores."""
    return int(torch.randint(2**62, ()))


def create_dropout_mask(x: Tensor, p: float, seed: int) -> Tensor:
    """Return a mask shaped like `x` that is 0 with probability `p`, and otherwise 1 / (1 - p)."""
    if x.is_cpu:
        random_bits = np.random.SFC64(seed).random_raw(math.ceil(x.numel() / 4)).view(np.int16)
        random_values = torch.from_numpy(random_bits)[: x.numel()].view(x.shape)
        mask = random_values.ge_(int(p * _LEVEL_COUNT) - _LEVEL_COUNT // 2).to(x.dtype)
    else:
        generator = torch.Generator(x.device).manual_seed(seed)
        mask = torch.empty_like(x).bernoulli_(1 - p, generator=generator)
    return mask.mul_(1 / (1 - p))


def apply_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """A drop-in replacement for `functional.dropout`."""
    if not (training and 0 < p < 1 and input.is_cpu) or inplace:
        return functional.dropout(input, p, training, inplace)
    return input * create_dropout_mask(input, p, draw_seed())


class FastDropoutMode(TorchFunctionMode):
    """Redirects a Hugging Face model's `functional.dropout` calls to `apply_dropout`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.dropout:
            function = apply_dropout
        return function(*args, **(kwargs or {}))
