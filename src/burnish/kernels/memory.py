"""Measure used and free memory, and control the glibc heap."""

import ctypes
import mmap
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # <malloc.h>
_MADV_HUGEPAGE, _MADV_PAGEOUT = 14, 21  # <sys/mman.h>
_CGROUP_FILES = {  # By version: limit file, usage file, and prefix of hierarchical statistics.
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_used_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device) if torch.cuda.is_available() else 0
    return psutil.Process().memory_info().rss


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *iterate_cgroup_free_bytes()])


def iterate_cgroup_free_bytes(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes of the process's cgroup and its ancestors, including page cache."""
    cgroup_file = root / "proc/self/cgroup"
    if not cgroup_file.exists():
        return
    for line in cgroup_file.read_text().splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[1 if controllers else 2]
        for cgroup in (Path(cgroup_path), *Path(cgroup_path).parents):
            directory = root / "sys/fs/cgroup" / controllers / cgroup.relative_to("/")
            with suppress(OSError, ValueError):  # It is not mounted here, or the limit is "max".
                limit_bytes = int((directory / limit_file).read_text())
                used_bytes = int((directory / usage_file).read_text())
                statistics = (directory / "memory.stat").read_text()
                cache_sizes = re.findall(rf"(?m)^{prefix}\w*active_file (\d+)", statistics)
                yield limit_bytes - used_bytes + sum(map(int, cache_sizes))


def is_out_of_memory(error: BaseException) -> bool:
    pattern = "out of memory|can't allocate memory|not enough memory|bad_alloc|create a primitive"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))
    )


def release_memory() -> None:
    """Return freed memory to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    torch.cuda.empty_cache()


def evict_pages(tensor: Tensor) -> None:
    """Page out a large memory-mapped `tensor`. It is read from its file again on access."""
    if _GLIBC and sys.platform == "linux" and tensor.is_cpu and tensor.nbytes > 2**22:
        _call_madvise(tensor.data_ptr(), tensor.nbytes, _MADV_PAGEOUT)


def _call_madvise(address: int, byte_count: int, advice: int) -> None:
    assert _GLIBC
    _GLIBC.madvise(ctypes.c_size_t(address & -mmap.PAGESIZE), ctypes.c_size_t(byte_count), advice)


@contextmanager
def reuse_heap_blocks(device: torch.device, byte_count: int) -> Iterator[None]:
    """Have glibc reuse large blocks; by default each is unmapped, then faulted in page by page."""
    if not _GLIBC or device.type != "cpu":
        yield
        return
    release_memory()
    _GLIBC.mallopt(_M_MMAP_MAX, 0)
    _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    # Grow the heap's address range by `byte_count` without touching it, and request huge pages.
    # The guard block above it keeps `release_memory` from unmapping the range and its advice.
    _GLIBC.malloc.restype = ctypes.c_size_t
    range_address = _GLIBC.malloc(ctypes.c_size_t(byte_count))
    guard_address = _GLIBC.malloc(ctypes.c_size_t(byte_count // 8))
    if range_address:
        _call_madvise(range_address, byte_count, _MADV_HUGEPAGE)
        _GLIBC.free(ctypes.c_size_t(range_address))
    try:
        yield
    finally:
        _GLIBC.free(ctypes.c_size_t(guard_address))
        _GLIBC.mallopt(_M_MMAP_MAX, 65536)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**26)
        release_memory()
