"""Start and monitor a run's worker processes on this host. If one fails, all are killed."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from burnish.parallel.rendezvous import STORE_VARIABLE
from burnish.utils.environment import get_missing_allocator_variables
from burnish.utils.errors import (
    ConnectionLostError,
    Interrupted,
    TrainingError,
    UserError,
    summarize_error,
)
from burnish.utils.signals import call_on_stdin_close, catch_stop_signals, describe_exit_code

_GRACE_PERIOD_SECONDS = 3


def launch_workers(function: Callable[[], Any], world_size: int) -> Any:
    """Call `function` in `world_size` processes, and return the result of rank 0."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        with _translate_pickle_errors():
            (directory / "call").write_bytes(pickle.dumps(function))
        processes = [_start_worker(directory, rank, world_size) for rank in range(world_size)]

        def forward_signal(signal_number: int) -> None:
            for process in processes:
                process.send_signal(signal_number)

        try:
            with catch_stop_signals(forward_signal):
                _wait_for_workers(processes)
            exit_codes = [process.poll() for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.communicate()
        return _read_result(directory, exit_codes)


@contextmanager
def _translate_pickle_errors() -> Iterator[None]:
    try:
        yield
    except (pickle.PickleError, AttributeError, ImportError, TypeError) as error:
        raise UserError(
            f"This data cannot be sent to other processes ({summarize_error(error)}). "
            "Give a list, a Dataset or a file, or start your script with torchrun."
        ) from None


def _start_worker(directory: Path, rank: int, world_size: int) -> subprocess.Popen[bytes]:
    cpu_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    thread_count = int(
        os.environ.get("OMP_NUM_THREADS") or min(cpu_count, psutil.cpu_count(False) or cpu_count)
    )
    worker_variables = {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size)),
        STORE_VARIABLE: str(directory / "store"),
        "OMP_NUM_THREADS": str(max(thread_count // world_size, 1)),
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
    }
    # All workers are on this host, so by default they listen only on the loopback interface.
    socket_variables = {}
    if loopback := next((name for name in psutil.net_if_addrs() if name in ("lo", "lo0")), None):
        socket_variables = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
    # With SIG_DFL, a Ctrl-C during the imports prints no traceback.
    script = "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    script += "from burnish.parallel.launch import run_worker; run_worker(sys.argv[1])"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", script, directory],
        env=socket_variables | os.environ | worker_variables | get_missing_allocator_variables(),
        stdin=subprocess.PIPE,
        start_new_session=True,  # A worker then receives a Ctrl-C once, from this process.
    )


def _wait_for_workers(processes: list[subprocess.Popen[bytes]]) -> None:
    """Return when all `processes` have exited, or a grace period after the first failure."""
    deadline = float("inf")
    while None in (exit_codes := [process.poll() for process in processes]):
        if any(exit_codes):
            deadline = min(deadline, time.monotonic() + _GRACE_PERIOD_SECONDS)
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)


def _read_result(directory: Path, exit_codes: list[int | None]) -> Any:
    """Return the result of rank 0, or raise the root cause of the workers' failure."""
    paths = [directory / f"outcome-{rank}" for rank in range(len(exit_codes))]
    results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
    errors = [result for result in results if isinstance(result, BaseException)]
    for error in errors:
        if not isinstance(error, ConnectionLostError):
            raise error
    for rank, exit_code in enumerate(exit_codes):
        if exit_code and not paths[rank].exists():
            if -exit_code in (signal.SIGINT, signal.SIGTERM):
                raise Interrupted(-exit_code)
            cause = (
                describe_exit_code(exit_code) if exit_code < 0 else "failed with the error above"
            )
            raise TrainingError(f"Process {rank} {cause}. The same command resumes the run.")
    if errors:
        raise errors[0]
    return results[0]


def run_worker(directory: str) -> None:
    """A worker's entry point: call the function pickled in `directory`, and store its result."""
    call_on_stdin_close(lambda: os._exit(1))  # stdin closes when the launcher exits.
    try:
        with _translate_pickle_errors():
            function = pickle.loads(Path(directory, "call").read_bytes())
        result = function()
    except (UserError, TrainingError, KeyboardInterrupt) as error:
        result = error
    Path(directory, f"outcome-{os.environ['RANK']}").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    # After a failure, a clean shutdown of the process groups could block indefinitely.
    if isinstance(result, BaseException):
        os._exit(0 if isinstance(result, Interrupted) else 1)
