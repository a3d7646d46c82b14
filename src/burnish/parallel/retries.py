"""Detect a launcher's automatic retry, which must not repeat `--restart`."""

import os
import socket
import uuid
from pathlib import Path
from typing import Any

from burnish.utils.distributed import DistributedContext

_PROCESS_TOKEN = uuid.uuid4().hex


def record_launch(dist_context: DistributedContext) -> dict[str, Any]:
    """Return the identifiers of this launch, which run.json stores."""
    return {
        "process": dist_context.run_on_main_rank(lambda: f"{_PROCESS_TOKEN} {os.getpid()}"),
        "agents": sorted(set(filter(None, dist_context.all_gather(_get_agent_id())))),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }


def is_retry(launch: dict[str, Any], stored_launch: dict[str, Any]) -> bool:
    """Whether `launch` is a retry of `stored_launch`, the last launch in a run directory."""
    if launch["process"] == stored_launch.get("process"):  # A script that trains twice.
        return False
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if is_requeued and launch["slurm_job"] == stored_launch.get("slurm_job"):
        return True
    if launch["agents"]:  # torchrun does not count a restart after a membership change.
        return not set(launch["agents"]).isdisjoint(stored_launch.get("agents", ()))
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def _get_agent_id() -> str | None:
    """Identify this host's torchrun by its log directory: random, and kept across restarts."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # LOGS/attempt_N/RANK/error.json
        return f"{socket.gethostname()}:{Path(error_file).parent.parent.parent}"
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return None if run_id == "none" else run_id
