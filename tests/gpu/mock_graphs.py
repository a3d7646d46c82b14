"""CUDA graphs on a CPU: a replay repeats the captured operations on the captured tensors."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class MockGraph(TorchDispatchMode):
    """A real capture executes nothing, so this one restores `gradients` at its end."""

    active_capture = None

    def __init__(self, gradients):
        super().__init__()
        self.gradients, self.calls = gradients, []

    def capture_begin(self, *_, **__):
        self.saved_gradients, MockGraph.active_capture = self.gradients.clone(), self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        MockGraph.active_capture = None
        self.gradients.copy_(self.saved_gradients)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "host sync"
        call = partial(operation, *args, **kwargs or {})
        outputs = call()
        self.calls.append((call, tree_leaves(outputs)))
        return outputs

    def replay(self):
        with torch.no_grad():
            for call, outputs in self.calls:
                for output, value in zip(outputs, tree_leaves(call()), strict=False):
                    if output.data_ptr() != value.data_ptr():
                        output.data.copy_(value)


def install_mock_graphs(monkeypatch, gradients):
    from triton.runtime.interpreter import InterpretedFunction

    launch, stream = InterpretedFunction.run, SimpleNamespace(wait_stream=lambda _: None)

    def record_launch(*arguments, **options):
        if MockGraph.active_capture:
            MockGraph.active_capture.calls.append((partial(launch, *arguments, **options), []))
        with _disable_current_modes():
            return launch(*arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", record_launch)
    monkeypatch.setattr(torch.random, "fork_rng", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", partial(MockGraph, gradients))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda: stream)
