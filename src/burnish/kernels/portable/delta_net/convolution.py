"""A gated delta net's causal depthwise convolution, one chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn import functional

from burnish.kernels.portable.delta_net.inputs import Chunk


class Convolution:
    """The causal convolution and SiLU of one chunk of `x` [tokens, key heads, width]."""

    def __init__(self, x: Tensor, weight: Tensor, chunk: Chunk) -> None:
        self.weight, self.chunk = weight, chunk
        self.max_shift = 0 if chunk.is_independent else len(weight) - 1
        self.context_length = min(self.max_shift, chunk.position)
        self.window = slice(chunk.tokens.start - self.context_length, chunk.tokens.stop)
        self.x = x[self.window].float()
        self.preactivation = self.x[self.context_length :] * weight[-1]
        for tap, input_rows, output_rows in self._iterate_shifted_taps():
            self.preactivation[output_rows].addcmul_(self.x[input_rows], weight[tap])
        self.output = functional.silu(self.preactivation)

    def _iterate_shifted_taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield each earlier row of `weight`, with its rows of `self.x` and of the output."""
        for shift in range(1, min(self.max_shift + 1, len(self.x))):
            offset = self.context_length - shift
            yield -1 - shift, slice(max(offset, 0), -shift), slice(max(-offset, 0), None)

    def backward(self, grad_output: Tensor, grad_x: Tensor, grad_weight: Tensor | None) -> None:
        """Write to `grad_x` and add to `grad_weight`. A sequence's last chunk must come first."""
        grad = torch.ops.aten.silu_backward(grad_output, self.preactivation)
        grad_window = torch.empty_like(self.x)
        grad_window[: self.context_length].zero_()
        torch.mul(grad, self.weight[-1], out=grad_window[self.context_length :])
        if grad_weight is not None:
            grad_weight[-1] += vecdot(grad, self.x[self.context_length :], dim=0)
        for tap, input_rows, output_rows in self._iterate_shifted_taps():
            grad_window[input_rows].addcmul_(grad[output_rows], self.weight[tap])
            if grad_weight is not None:
                grad_weight[tap] += vecdot(grad[output_rows], self.x[input_rows], dim=0)
        if not self.chunk.is_last:  # The next chunk has written the gradient of its context.
            overlap = slice(max(len(self.x) - self.max_shift, 0), None)
            grad_window[overlap] += grad_x[self.window][overlap]
        grad_x[self.window] = grad_window
