"""Environment variables that libraries read only once. This module does not import torch."""

import os
import platform


def set_default_variables() -> None:
    # With accelerate's FSDP default, transformers leaves the weights zero on ranks above 0.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    # oneDNN caches generated code for each shape; the default 1,024 entries take over 0.5 GB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        # torch.compile takes 8 s to probe the C++ compiler, which the startup check tests anyway.
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    is_native_linux = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    if is_native_linux and "PYTORCH_ALLOC_CONF" not in os.environ:
        # Micro-batches differ in size, and fixed segments of GPU memory are reused only by
        # tensors that fit them.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def get_missing_allocator_variables() -> dict[str, str]:
    """Return the glibc variables that a process needs at startup and that this process lacks.

    An aligned allocation leaves small free chunks around a tensor. In glibc's tcache and fastbins
    they prevent freed tensors from coalescing, and the heap grows by 0.4 GB.
    """
    current_tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] != "glibc" or "tcache_count" in current_tunables:
        return {}
    required_tunables = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    return {"GLIBC_TUNABLES": f"{current_tunables}:{required_tunables}".lstrip(":")}
