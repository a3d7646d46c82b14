"""These tests run on a GPU, or on a CPU under Triton's interpreter (TRITON_INTERPRET=1)."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from burnish.data.sample import TokenSequence, create_samples
from burnish.kernels.cuda.config import is_interpreted

HAS_GPU = torch.cuda.is_available() and not is_interpreted()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
PRECISION, DTYPE = ("bf16", torch.bfloat16) if HAS_GPU else ("fp16", torch.float16)
ROUNDING_ERROR = torch.finfo(DTYPE).eps

needs_triton = pytest.mark.skipif(
    not (
        find_spec("triton")
        and (is_interpreted() or (HAS_GPU and torch.cuda.is_bf16_supported(False)))
    ),
    reason="needs Triton, and a GPU with bf16 or TRITON_INTERPRET=1",
)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def create_prefix_tree(seed, sample_count=5, max_branch_length=120):
    """Return samples that each share a random, possibly empty, prefix with the previous one."""
    generator, sequences, token_ids = np.random.default_rng(seed), [], np.empty(0, np.int32)
    for _ in range(sample_count):
        length = len(token_ids)
        shared_length = generator.choice([0, length, generator.integers(length + 1)])
        branch = generator.integers(99, size=generator.integers(2, max_branch_length))
        token_ids = np.r_[token_ids[:shared_length], branch].astype(np.int32)
        first_trained_index = generator.integers(1, len(token_ids))
        sequences.append(TokenSequence(token_ids, np.arange(len(token_ids)) >= first_trained_index))
    return create_samples(sequences)


def compute_with_gradients(function, inputs, parameters=()):
    """Return the outputs, then the gradients for a seeded random gradient of each output."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    output_gradients = [torch.randn(x.shape, generator=generator).to(DTYPE).to(x) for x in outputs]
    return *outputs, *torch.autograd.grad(outputs, [*inputs, *parameters], output_gradients)


def assert_close_in_norm(actual_tensors, expected_tensors, tolerance=2 * ROUNDING_ERROR):
    for index, (actual, expected) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
        assert actual.shape == expected.shape
        error = (actual.double().cpu() - expected.double().cpu()).norm()
        assert error <= tolerance * expected.double().norm().cpu(), f"tensor {index}"
