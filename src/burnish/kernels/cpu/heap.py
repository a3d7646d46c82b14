"""Keep heap fragmentation from taking a CPU process past its planned memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels import memory
from burnish.kernels.profiles import get_device_profile
from burnish.utils.environment import get_missing_allocator_variables


class HeapTrimmer:
    """Released pages have to be faulted in again, so they are released only above a threshold."""

    def __init__(
        self,
        device: torch.device,
        layers: Sequence[nn.Module],
        working_bytes: float,
        peak_bytes: float,
        memory_limit: float,
    ) -> None:
        """`working_bytes` are the temporaries of one layer for the largest micro-batch."""
        self.device, self.is_enabled = device, get_device_profile(device).uses_host_heap
        self.threshold, safe_limit = peak_bytes * 1.05, memory_limit - 0.5 * working_bytes
        if get_missing_allocator_variables():  # glibc's default settings fragment the heap more.
            self.threshold += 5 * working_bytes
            safe_limit -= working_bytes
        if self.is_enabled and self.threshold > safe_limit:
            self.threshold = safe_limit
            for layer in layers:  # Near the limit, a check after each micro-batch is too late.
                layer.register_forward_hook(self._trim_around_layer)

    def trim_if_needed(self, *_: Any) -> None:
        if self.is_enabled and memory.get_used_bytes(self.device) > self.threshold:
            memory.release_memory()

    def _trim_around_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self.trim_if_needed()
        last_output = output[-1] if isinstance(output, tuple) else output
        if isinstance(last_output, Tensor) and last_output.requires_grad:
            last_output.register_hook(self.trim_if_needed)
