"""Benchmark utilities: the peers' virtual environments, and process time and memory measurement."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).resolve().parent
PEER_PACKAGES = {"trl": ["trl", "peft", "psutil", "bitsandbytes"], "unsloth": ["unsloth"]}


def ensure_peer_python(name, uses_cuda=False):
    """Return the interpreter of peer `name`, installed on first use with this torch version."""
    venv_directory = BENCH_DIRECTORY / ".peers" / name
    python = str(venv_directory / "bin" / "python")
    if not (venv_directory / "ready").exists():
        print(f"Installing {name} in {venv_directory}", flush=True)
        torch_requirement = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
        for packages in ([torch_requirement], [torch_requirement, *PEER_PACKAGES[name]]):
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        if not uses_cuda:  # These packages' CUDA builds fail to import with a CPU build of torch.
            command = [python, "-m", "pip", "uninstall", "-qy", "torchvision", "xformers"]
            subprocess.run(command, check=True)
        (venv_directory / "ready").touch()
    return python


@dataclass
class Measurement:
    start_time: float
    seconds: float
    peak_gb: float  # Peak resident memory of the largest process, from start to exit.
    paused_seconds: list[float]  # Cumulative time suspended before each step was logged.


def measure_command(command, directory, environment=None):
    """Run `command` in `directory` with a cold compiler cache. Return None if it fails."""
    run = measure_stepwise(command, directory, environment, should_pause=False)
    return run_round_robin({"": run})[""]


def run_round_robin(runs):
    """Advance the generators in the dict `runs` in rotation, and collect their return values.

    Shared cores vary in speed by a third within minutes, so sequential runs are not comparable.
    """
    results = {}
    try:
        while len(results) < len(runs):
            for name in [name for name in runs if name not in results]:
                try:
                    next(runs[name])
                except StopIteration as stop:
                    results[name] = stop.value
    finally:
        for run in runs.values():
            run.close()
    return results


def measure_stepwise(command, directory, environment, should_pause):
    """Generator form of `measure_command`.

    With `should_pause`, it suspends the process and yields after each training step.
    """
    directory.mkdir(parents=True, exist_ok=True)
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
        "TMPDIR": str(directory),  # Precompiled headers go here, not in the cache directory.
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **(environment or {}),
    }
    metrics_path = directory / "metrics.jsonl"
    paused_seconds, total_paused_seconds = [], 0.0
    start_time = time.time()
    with (directory / "log.txt").open("w") as log:
        process = subprocess.Popen(
            [*map(str, command)],
            cwd=directory,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        while not (wait_result := os.wait4(process.pid, os.WNOHANG if should_pause else 0))[0]:
            time.sleep(0.05)
            step_count = metrics_path.read_bytes().count(b"\n") if metrics_path.exists() else 0
            if step_count > len(paused_seconds):
                paused_seconds += [total_paused_seconds] * (step_count - len(paused_seconds))
                os.killpg(process.pid, signal.SIGSTOP)
                pause_start_time = time.time()
                yield
                total_paused_seconds += time.time() - pause_start_time
                os.killpg(process.pid, signal.SIGCONT)
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    _, exit_status, usage = wait_result
    if exit_status:
        print(f"Failed: {(directory / 'log.txt').read_text()[-1500:]}", flush=True)
        return None
    seconds = time.time() - start_time - total_paused_seconds
    return Measurement(start_time, seconds, usage.ru_maxrss * 1024 / 1e9, paused_seconds)


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)
