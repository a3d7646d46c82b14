"""Delete old checkpoints, except those that another process is reading."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from burnish.run.checkpoint import (
    Checkpoint,
    list_intact_checkpoints,
    locate_checkpoint,
    require_verified,
    select_best_checkpoint,
)
from burnish.run.directory import Run
from burnish.utils import files
from burnish.utils.run_files import is_run_directory

_GUARD_NAME = ".prune.lock"  # Held while a lease is taken or a checkpoint is renamed for deletion.


def prune_checkpoints(run: Run, keep_count: int, uploading_path: Path | None) -> None:
    """Retain the latest `keep_count`, the best, and the latest from before a divergence."""
    checkpoints = list_intact_checkpoints(run)
    healthy = [checkpoint for checkpoint in checkpoints if checkpoint.state.get("healthy", True)]
    retained = [*checkpoints[-keep_count:], *healthy[-1:], select_best_checkpoint(checkpoints)]
    for checkpoint in checkpoints:
        if checkpoint in retained or checkpoint.path == uploading_path:
            continue
        with FileLock(run.path / _GUARD_NAME):
            if any(map(_is_lease_held, run.path.glob(f".{checkpoint.path.name}.*.lease"))):
                continue
            removed_path = checkpoint.path.rename(run.path / ".removed.partial")
        files.remove_path(removed_path)


def _is_lease_held(lease: Path) -> bool:
    try:
        with FileLock(lease, blocking=False):
            pass
    except Timeout:
        return True
    lease.unlink(missing_ok=True)  # Its process was killed.
    return False


@contextmanager
def lease_checkpoint(path: Path, name: str | None = None) -> Iterator[Checkpoint]:
    """Yield the verified checkpoint `path`, or `name` of the run `path`, and block its pruning."""
    directory = path if is_run_directory(path) else path.resolve().parent.parent
    with ExitStack() as leases:
        with ExitStack() as guard:
            is_guarded = False
            with suppress(OSError):  # A read-only run directory.
                if is_run_directory(directory):
                    guard.enter_context(FileLock(directory / _GUARD_NAME))
                    is_guarded = True
            checkpoint = locate_checkpoint(name or str(path), Run(path) if name else None)
            if is_guarded:
                lease = directory / f".{checkpoint.path.resolve().name}.{uuid.uuid4().hex}.lease"
                leases.callback(lease.unlink, missing_ok=True)
                leases.enter_context(FileLock(lease))
        yield require_verified(checkpoint)
