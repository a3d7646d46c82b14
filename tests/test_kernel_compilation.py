"""Every Triton kernel compiles for GPUs that are not present, and fits their shared memory.

The interpreter accepts code that the compiler rejects, so tests/gpu cannot replace this.
"""

from types import SimpleNamespace

import pytest
import torch
from runner_support import CPU, build_model, compute_runner_gradients, create_random_samples

from burnish.kernels.cuda import config
from burnish.kernels.cuda.tree_mask import TreeMask
from burnish.kernels.portable import fused
from burnish.model.fast_runner import FastRunner
from burnish.model.placement import Placement

triton = pytest.importorskip("triton")
SHARED_MEMORY_KILOBYTES = {80: 163, 89: 99, 90: 227, 120: 99}
pytestmark = pytest.mark.skipif(config.is_interpreted(), reason="needs Triton's compiler")


@pytest.fixture(params=SHARED_MEMORY_KILOBYTES, ids="sm_{}".format)
def compiler(request, monkeypatch):
    """Make each launch compile its kernel for one architecture, with the launch's arguments."""
    from triton.backends.compiler import GPUTarget

    capability, kernel_names, original_run = request.param, set(), triton.JITFunction.run
    shared_memory_bytes = SHARED_MEMORY_KILOBYTES[capability] * 1024
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_kernel(kernel, *arguments, **options):
        binary = original_run(kernel, *arguments, **options | {"warmup": True})
        assert binary.asm["cubin"] and binary.metadata.target.arch == capability
        assert binary.metadata.shared <= shared_memory_bytes, (kernel.__name__, options)
        kernel_names.add(f"{kernel.__module__}.{kernel.__name__}")

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    return SimpleNamespace(shared_memory_bytes=shared_memory_bytes, kernel_names=kernel_names)


@pytest.mark.parametrize(("head_dim", "window", "softcap"), [(128, None, None), (256, 512, 50.0)])
def test_attention_tiles_fit_shared_memory(compiler, head_dim, window, softcap):
    """These are the largest head dimensions of each set of tiles."""
    from burnish.kernels.cuda.tree_attention import TreeAttention

    mask = TreeMask(torch.full((300,), 300), torch.arange(300), window)
    q, k, v = (
        torch.zeros(300, count, head_dim).bfloat16().requires_grad_() for count in (16, 8, 8)
    )
    for tiles in config.get_tile_candidates(head_dim, compiler.shared_memory_bytes):
        TreeAttention(mask, softcap, tiles)(q, k, v).sum().backward()
    assert len(compiler.kernel_names) == 3


def test_non_attention_kernels_compile(compiler):
    kernels = config.KernelConfig(config.TRITON_KERNELS - {"tree_attention"})
    model = build_model("gemma3_text", "full", final_logit_softcapping=30.0)
    placement = Placement(torch.bfloat16, CPU, kernels=kernels)
    runner = FastRunner(model, placement, fused.FusedFunctions())
    compute_runner_gradients(runner, [create_random_samples([9])])
    assert len(compiler.kernel_names) == 7
