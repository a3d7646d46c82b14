"""All-reduce the replicas' gradients once per step, overlapped with the last backward pass."""

from functools import partial
from typing import Any

import torch
from torch import distributed

from burnish.model.buffers import FlatBuffers

_MIN_BUCKET_NUMEL = 2**23


class GradientReducer:
    """Every rank reduces the same buckets in the same order, even those it has no gradients for."""

    def __init__(self, buffers: FlatBuffers, group: Any) -> None:
        buckets: list[list[torch.Tensor]] = [[]]
        for parameters in buffers.layers:
            if _count_elements(buckets[-1]) >= _MIN_BUCKET_NUMEL:
                buckets.append([])
            buckets[-1] += parameters
        buckets = [bucket for bucket in [*buckets, buffers.others] if bucket]
        self.expected_hook_counts = [len(bucket) for bucket in buckets]
        # The output head's gradient triggers no hook, so leave its bucket to `finish_reduction`.
        if buffers.others:
            self.expected_hook_counts[-1] += 1
        self.group = group
        self.bucket_gradients = buffers.gradients.split([*map(_count_elements, buckets)])
        for bucket_index, bucket in enumerate(buckets):
            hook = partial(self._mark_gradient_ready, bucket_index)
            for parameter in bucket:  # The hook also runs when a matmul has added the gradient.
                parameter.register_post_accumulate_grad_hook(hook)
        self.pending_hook_counts: list[int] = []  # Empty except in the last backward pass.
        self.handles: list[Any] = []  # One for each all-reduce that has been started.

    def start_reduction(self) -> None:
        """Call before the step's last backward pass."""
        self.pending_hook_counts = [*self.expected_hook_counts]

    def _mark_gradient_ready(self, bucket_index: int, _: torch.Tensor) -> None:
        if self.pending_hook_counts:
            self.pending_hook_counts[bucket_index] -= 1
            while self._has_next_bucket() and not self.pending_hook_counts[len(self.handles)]:
                self._reduce_next_bucket()

    def _has_next_bucket(self) -> bool:
        return len(self.handles) < len(self.bucket_gradients)

    def _reduce_next_bucket(self) -> None:
        gradients = self.bucket_gradients[len(self.handles)]
        self.handles.append(distributed.all_reduce(gradients, group=self.group, async_op=True))

    def finish_reduction(self) -> None:
        while self._has_next_bucket():
            self._reduce_next_bucket()
        for handle in self.handles:
            handle.wait()
        self.pending_hook_counts, self.handles = [], []


def _count_elements(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
