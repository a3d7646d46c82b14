"""CUDA graphs, for micro-batches whose kernels take longer to launch than to run."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.portable.linear import round_up


def round_row_count(row_count: int) -> int:
    """Up to one of 16 sizes in each doubling, and to a multiple of 64."""
    return round_up(row_count, max((1 << row_count.bit_length()) // 32, 64))


class GraphedFunction:
    """Replays the forward and the backward pass of `function`, captured once for each row count.

    All arguments and the result have the same number of rows. Only the first argument gets a
    gradient; parameters accumulate theirs in place. The graphs share their memory, so each forward
    pass must be followed by its backward pass, and its result is valid only until the next call.
    """

    def __init__(self, function: Callable[..., Tensor], max_row_count: int) -> None:
        self.function, self.max_row_count = function, round_row_count(max_row_count)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.cuda.CUDAGraph]] = {}
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        row_count = len(inputs[0])
        if not self.inputs:
            self._initialize(inputs)
        if row_count not in self.graphs:
            self.graphs[row_count] = self._capture(row_count)
        return _ReplayFunction.apply(self, *inputs)

    def _initialize(self, inputs: Sequence[Tensor]) -> None:
        """Runs once without a graph, since kernels cannot be compiled during a capture."""
        with self._use_capture_stream(), torch.random.fork_rng([inputs[0].device]):
            output = self.function(inputs[0].detach().requires_grad_(), *inputs[1:])
            output.backward(torch.zeros_like(output))  # Adds nothing to the parameters' gradients.
        self.input_grad, self.output, self.output_grad, *self.inputs = (
            tensor.new_zeros((self.max_row_count, *tensor.shape[1:]))
            for tensor in (inputs[0], output, output, *inputs)
        )
        del output
        gc.collect()  # Destroying an unreferenced graph during a capture would invalidate it.
        torch.cuda.empty_cache()  # The graphs' pool cannot reuse this run's memory.

    def _capture(self, row_count: int) -> tuple[torch.cuda.CUDAGraph, torch.cuda.CUDAGraph]:
        first, *others = (tensor[:row_count] for tensor in self.inputs)
        first = first.detach().requires_grad_()
        with self._use_capture_stream(), torch.compiler.set_stance("eager_on_recompile"):
            with self._capture_graph() as forward:
                output = self.function(first, *others)
                self.output[:row_count] = output.detach()
            with self._capture_graph() as backward:
                output.backward(self.output_grad[:row_count])
                assert first.grad is not None
                self.input_grad[:row_count] = first.grad
        return forward, backward

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    @contextmanager
    def _capture_graph(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, it neither waits for the device nor empties the cache."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


class _ReplayFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: GraphedFunction, *inputs: Tensor) -> Tensor:
        ctx.graphed, row_count = graphed, len(inputs[0])
        for buffer, tensor in zip(graphed.inputs, inputs, strict=True):
            buffer[:row_count] = tensor
        graphed.graphs[row_count][0].replay()
        return graphed.output[:row_count].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        graphed, row_count = ctx.graphed, len(grad)
        graphed.output_grad[:row_count] = grad
        graphed.graphs[row_count][1].replay()
        return None, graphed.input_grad[:row_count], *[None] * (len(graphed.inputs) - 1)
