"""Initialize the process groups of a run started by torchrun, accelerate or `launch_workers`."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from burnish.recipe import Recipe
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import ConnectionLostError, UserError, summarize_error

STORE_VARIABLE = "BURNISH_STORE"  # The path of a `FileStore`, for processes on one host.
# A rank waits in the CPU group while other ranks load, checksum, export or upload a large model.
# The device group keeps a short timeout. If a rank exits, its closed connections end the wait.
HOST_TIMEOUT = timedelta(days=1)
_ACCELERATE_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}


def get_launched_world_size() -> int | None:
    """Return None if no launcher started this process."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def _is_accelerate_flag_set(name: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true"


def apply_launcher_settings(recipe: Recipe) -> Recipe:
    """Merge the launcher's settings into `recipe`. Raises `UserError` if they conflict."""
    launcher_settings: dict[str, Any] = {}
    if world_size := get_launched_world_size():
        launcher_settings["devices"] = world_size
    if precision := os.environ.get("ACCELERATE_MIXED_PRECISION"):
        if (
            _is_accelerate_flag_set("DEEPSPEED")
            or _is_accelerate_flag_set("MEGATRON_LM")
            or precision not in _ACCELERATE_PRECISIONS
        ):
            raise UserError(
                "accelerate is set to DeepSpeed, Megatron or fp8, which Burnish does not use. "
                "Configure it for multi-GPU or FSDP, in bf16 or fp16."
            )
        if not (world_size or recipe.devices) and "MASTER_ADDR" in os.environ:
            raise UserError(
                "accelerate is set to several CPU processes, but does not start them or say how "
                "many. Add --devices N after `burnish train`."
            )
        if not world_size and "MASTER_ADDR" not in os.environ:
            launcher_settings["devices"] = 1
        launcher_settings["precision"] = _ACCELERATE_PRECISIONS[precision]
        if _is_accelerate_flag_set("FSDP"):
            launcher_settings["parallel"] = "fsdp"
        if _is_accelerate_flag_set("CPU"):
            launcher_settings["device"] = "cpu"
    for key, value in launcher_settings.items():
        if getattr(recipe, key) not in (None, "auto", value):
            raise UserError(
                f"The recipe has {key}: {getattr(recipe, key)}, but the launcher is set to "
                f"{value}. Change one of them."
            )
    return recipe.model_copy(update=launcher_settings)


@contextmanager
def init_distributed(recipe: Recipe) -> Iterator[DistributedContext]:
    world_size = get_launched_world_size() or 1
    if world_size == 1:
        yield DistributedContext()
        return
    from torch import distributed

    from burnish.kernels.device import select_device, set_local_device
    from burnish.kernels.profiles import get_device_profile

    rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
    device = select_device(recipe.device)
    set_local_device(device, local_rank)
    if is_group_owner := not distributed.is_initialized():
        store = _create_attempt_store(_open_store(rank, world_size), rank, world_size)
        distributed.init_process_group(
            get_device_profile(device).distributed_backend,
            store=store,
            rank=rank,
            world_size=world_size,
        )
    cpu_group = distributed.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    terminal.stdout_console.quiet = terminal.stderr_console.quiet = rank > 0
    try:
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        yield DistributedContext(rank, world_size, local_world_size, cpu_group)
        # A barrier: the other ranks wait here while the main rank exports and uploads.
        DistributedContext(rank, world_size, cpu_group=cpu_group).all_gather(None)
    except RuntimeError as error:
        if not re.search(r"gloo|NCCL|[Cc]onnection (closed|reset)", str(error)):
            raise
        raise ConnectionLostError(
            f"Process {rank} lost its connection to another process: {summarize_error(error)}"
        ) from None
    finally:
        terminal.stdout_console.quiet = terminal.stderr_console.quiet = False
    if is_group_owner:
        distributed.destroy_process_group()


def _open_store(rank: int, world_size: int) -> Any:
    from torch import distributed

    if STORE_VARIABLE in os.environ:
        store = distributed.FileStore(os.environ[STORE_VARIABLE], world_size)
    else:
        store = next(distributed.rendezvous("env://", rank, world_size, timeout=HOST_TIMEOUT))[0]
    store.set_timeout(HOST_TIMEOUT)  # A rank may count a large file's rows before it connects.
    return store


def _create_attempt_store(store: Any, rank: int, world_size: int) -> Any:
    """Wrap `store` with a random key prefix from rank 0, which no earlier attempt has used.

    torchrun keeps its store across restarts, and its hosts may disagree on the restart count.
    """
    from torch import distributed

    prefix = uuid.uuid4().hex
    if rank > 0:
        request_id = prefix
        store.set(f"burnish/process/{rank}", request_id)
        prefix = store.get(f"burnish/prefix/{request_id}").decode()
    store.add(f"burnish/arrived/{prefix}", 1)
    while rank == 0 and store.add(f"burnish/arrived/{prefix}", 0) < world_size:
        for peer_rank in range(1, world_size):
            request_id = store.get(f"burnish/process/{peer_rank}").decode()
            store.set(f"burnish/prefix/{request_id}", prefix)
        time.sleep(0.05)
    return distributed.PrefixStore(prefix, store)
