"""Fully fine-tune SmolLM2-135M on two single-threaded ranks, with each strategy and with TRL.

python bench/parallel.py --data gsm8k-train.jsonl
"""

import argparse
import json
import os
import resource
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import BENCH_DIRECTORY, ensure_peer_python, measure_command, print_table
from jobs import CPU_JOBS, prepare_job, run_machine_command

from burnish.utils.environment import get_missing_allocator_variables

WARMUP_STEPS = 3  # The heap is still growing in these steps.
WORLD_SIZES = {"auto": 1, "ddp": 2, "fsdp": 2, "pipeline": 2, "TRL": 2}


def run_worker(strategy_name):
    """Train as one rank. Record its weight and optimizer state bytes, and its peak memory."""
    import burnish
    from burnish.training.checkpointer import Checkpointer

    job_config = json.loads(Path("../job.json").read_text())
    original_save, state_sizes = Checkpointer.save, []

    def measure_and_save(self, *args, **kwargs):
        parameters = self.strategy.trainable_parameters
        tensors = [*parameters.values(), *self.optimizer.get_state().values()]
        local_tensors = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
        state_sizes.append(sum(tensor.nbytes for tensor in local_tensors))
        return original_save(self, *args, **kwargs)

    Checkpointer.save = measure_and_save
    settings = {key: job_config[key] for key in ("model", "method", "steps", "lr", "batch")}
    settings |= {"shuffle": False, "schedule": "constant", "warmup": 0}
    burnish.train(**settings, data=job_config["examples"], parallel=strategy_name, out="run")
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(f"memory-{os.environ['RANK']}").write_text(json.dumps([state_sizes[0], peak_bytes]))


def measure_contender(name, world_size, job_config, directory):
    python = ensure_peer_python("trl") if name == "TRL" else sys.executable
    command = [python, "-m", "torch.distributed.run", "--nproc-per-node", world_size]
    command += ["--master-addr", "127.0.0.1"]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if name == "TRL":
        peer_settings = {
            "tool": "trl",
            "micro_batch": 2,
            "recompute": False,
            "config": {"ddp_backend": "gloo"},
        }
        (directory.parent / "trl.json").write_text(json.dumps(peer_settings))
        command += [BENCH_DIRECTORY / "train_peer.py", "../job.json", "../trl.json", "run"]
    else:
        command += [__file__, "--work", name]
        environment |= get_missing_allocator_variables()
    measurement = measure_command(command, directory, environment)
    metrics = [*map(json.loads, (directory / "run/metrics.jsonl").read_text().splitlines())]
    timestamps = [entry.get("seconds") or entry["time"] for entry in metrics]
    timed_seconds = timestamps[-1] - timestamps[WARMUP_STEPS - 1]
    rank_usage = [json.loads(path.read_text()) for path in sorted(directory.glob("memory-*"))]
    rank_peaks = ", ".join(f"{peak_bytes / 1e9:.2f}" for _, peak_bytes in rank_usage)
    return {
        "speed": sum(job_config["tokens"][WARMUP_STEPS:]) / timed_seconds,
        "state": ", ".join(f"{state_bytes / 1e9:.2f}" for state_bytes, _ in rank_usage),
        "peak": rank_peaks or f"{measurement.peak_gb:.2f}",
        "loss": metrics[-1]["loss"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        run_worker(options.work)
        return
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        job = replace(CPU_JOBS["full"], step_count=options.steps)
        precision = run_machine_command("describe")["precision"]
        job_config = prepare_job(job, options.data, precision, directory)
        (directory / "job.json").write_text(json.dumps(job_config))
        for name, world_size in WORLD_SIZES.items():
            results[name] = measure_contender(name, world_size, job_config, directory / name)
            print(name, results[name], file=sys.stderr, flush=True)
    header = ["", "tokens per second", "of twice one process", "ratio to TRL"]
    header += ["weights and optimizer state, GB", "peak memory, GB", "last loss"]
    rows = [
        [
            "one process" if name == "auto" else name,
            f"{result['speed']:.0f}",
            f"{result['speed'] / 2 / results['auto']['speed']:.0%}",
            f"{result['speed'] / results['TRL']['speed']:.2f}",
            result["state"],
            result["peak"],
            f"{result['loss']:.3f}",
        ]
        for name, result in results.items()
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
