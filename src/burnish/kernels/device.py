"""Select a device, query its features, and configure the process for it."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from burnish.kernels import memory
from burnish.recipe import parse_byte_size
from burnish.utils.errors import TrainingError, UserError
from burnish.utils.terminal import format_bytes, format_count

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def get_default_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def resolve_device_type(device_type: str) -> str:
    """The setting `device` with `auto` resolved. The device need not exist on this machine."""
    return get_default_device_type() if device_type == "auto" else device_type


def select_device(device_type: str = "auto") -> torch.device:
    if device_type not in ("auto", "cpu", get_default_device_type()):
        raise UserError(f"device is {device_type}, but torch finds no such device here.")
    if (device_type := resolve_device_type(device_type)) == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(device_type)


def set_local_device(device: torch.device, local_rank: int) -> None:
    """Make the GPU of `local_rank` this process's current one."""
    if device.type != "cuda":
        return
    if local_rank >= (gpu_count := torch.cuda.device_count()):
        raise UserError(f"More processes were started than the {gpu_count} GPUs of this host.")
    torch.cuda.set_device(local_rank)


def get_device_count(device_type: str) -> int:
    return torch.cuda.device_count() if device_type in ("auto", "cuda") else 1


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"CPU, {format_count(torch.get_num_threads(), 'thread')}"
    return "Apple GPU"


def is_onednn_dtype(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def get_default_precision(device: torch.device) -> str:
    """The fastest precision that the device has instructions for; emulated bf16 loses to fp32."""
    if device.type == "cuda":
        lacks_bf16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(False)
        return "fp16" if lacks_bf16 else "bf16"
    if device.type == "cpu" and is_onednn_dtype(torch.bfloat16):
        # On x86, oneDNN also reports bf16 support on plain AVX-512, where it emulates bf16.
        return "bf16" if not IS_X86 or torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "fp32"


def supports_int8_matmul(device: torch.device) -> bool:
    """Without AVX-512's instructions for it, `torch._int_mm` is a plain loop on a CPU."""
    return device.type == "cpu" and IS_X86 and get_default_precision(device) == "bf16"


def copy_to_device(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy host data to the device without waiting for the work queued there."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_host_copy(tensor: torch.Tensor) -> Callable[[], list[float]]:
    """A function that returns `tensor`'s values. It does not wait for work queued after this."""
    if not tensor.is_cuda:
        return tensor.tolist
    host_tensor, event = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()

    def read_values() -> list[float]:
        event.synchronize()
        return host_tensor.tolist()

    return read_values


@contextmanager
def disable_tf32() -> Iterator[None]:
    """What runs in fp32 needs its precision: TF32 would round RoPE's positions past 2,048.

    torch has two interfaces for this, and its older getters, which Inductor calls, raise if the two
    disagree. The older setter sets both.
    """
    backends: Any = torch.backends
    cuda, cpu = backends.cuda.matmul, backends.mkldnn.matmul
    previous = cuda.fp32_precision, cpu.fp32_precision
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        if previous[0] == "tf32":
            torch.set_float32_matmul_precision("medium" if previous[1] == "bf16" else "high")
        cuda.fp32_precision, cpu.fp32_precision = previous


@contextmanager
def configure_process(
    device: torch.device, peak_bytes: float, memory_cap: str | None = None
) -> Iterator[None]:
    """Process-wide settings for the duration of a run that needs about `peak_bytes`."""
    is_cuda = device.type == "cuda"
    if is_cuda and memory_cap:
        fraction = parse_byte_size(memory_cap) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(fraction, 1.0))
    try:
        with (
            torch.enable_grad(),
            disable_tf32(),
            torch.random.fork_rng([device] if is_cuda else []),
            memory.reuse_heap_blocks(device, int(2 * peak_bytes)),
        ):
            yield
    except (RuntimeError, MemoryError) as error:
        if not memory.is_out_of_memory(error):
            raise
        raise TrainingError(
            f"Out of memory, though the run should need about {format_bytes(peak_bytes)}. "
            "Free some, or set memory to less than that, and run the same command again."
        ) from None
    finally:
        if is_cuda and memory_cap:
            torch.cuda.set_per_process_memory_fraction(1.0)
