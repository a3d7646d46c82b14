"""What the rest of the code needs to know about a type of device. Reading it needs no device."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DeviceProfile:
    # Planning.
    ideal_token_count: int = 1664  # A larger micro-batch is no faster for each token.
    overhead_token_count: int = 150  # The fixed cost of a micro-batch, counted in tokens.
    min_compile_work: float = 1e11  # Tokens x layers x hidden size that repay a cold compile.
    has_own_memory: bool = False  # Otherwise the processes of a host share its memory.
    runtime_bytes: float = 1.5e8  # The driver's context and workspaces, or generated kernels.
    compiler_bytes: float = 1e8
    softmax_bytes_per_logit: int = 12  # fp32 temporaries, where the full logits exist.

    # Execution.
    has_gpu_kernels: bool = False  # Those of `kernels.cuda`, which are timed on the device.
    overlaps_steps: bool = False  # The host prepares the next step while the device computes.
    has_fused_gradient_scaling: bool = True  # Fused optimizers read `grad_scale` and `found_inf`.
    pads_rows: bool = False  # Matmuls are faster with a multiple of `ROW_MULTIPLE` rows.
    uses_sparse_embeddings: bool = False  # Only the rows in use are added to the gradient.
    replaces_dropout: bool = False  # `FastDropoutMode` is faster than torch's dropout.
    uses_host_heap: bool = False  # Tensors are allocated by malloc.
    max_norm_entry_count: int = 2**30  # The longest vector whose fp32 norm is accurate.
    generates_in_fp32: bool = False  # By default, since nothing checks 16 bits for generation.
    distributed_backend: str | None = "gloo"


_PROFILES = {
    "cpu": DeviceProfile(
        min_compile_work=2e9,  # A cold compile takes about 20 s.
        softmax_bytes_per_logit=0,  # It takes a few rows at a time.
        pads_rows=True,
        uses_sparse_embeddings=True,
        replaces_dropout=True,
        uses_host_heap=True,
        max_norm_entry_count=2**20,
        generates_in_fp32=True,
    ),
    "cuda": DeviceProfile(
        ideal_token_count=16384,
        overhead_token_count=500,
        has_own_memory=True,
        runtime_bytes=8e8,
        compiler_bytes=0,
        has_gpu_kernels=True,
        overlaps_steps=True,
        distributed_backend="nccl",
    ),
    "mps": DeviceProfile(
        min_compile_work=float("inf"), has_fused_gradient_scaling=False, distributed_backend=None
    ),
    "meta": DeviceProfile(),
}


def get_device_profile(device: torch.device) -> DeviceProfile:
    return _PROFILES[device.type]
