"""Benchmark Burnish and its peers with interleaved steps, on the same examples in the same order.

python bench/train.py --data DIRECTORY

It runs on the CPU; gpu.py is for a GPU. docs/speed.md lists the files. By default, all jobs run.
Peers are installed under bench/.peers on first use.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from statistics import mean

from harness import (
    BENCH_DIRECTORY,
    ensure_peer_python,
    measure_stepwise,
    print_table,
    run_round_robin,
)
from jobs import CPU_JOBS, prepare_job, run_machine_command

# Like the Python API, this trains in the calling process, which is not re-executed.
IN_PROCESS_SCRIPT = "import sys, burnish.cli; sys.exit(burnish.cli.main())"


def parse_contender(name):
    """unsloth|trl|plain[:MICRO_BATCH[:compile][:recompute][:fp32]]. A bare name uses defaults."""
    tool, *options = name.split(":")
    if not options:
        return {"tool": tool}
    switches = {key: key in options for key in ("compile", "recompute", "fp32")}
    return {"tool": tool, "micro_batch": int(options[0]), **switches}


def prepare_command(name, job_config, directory):
    """Return contender `name`'s command and environment. A peer's inputs go in `directory`."""
    settings = parse_contender(name)
    tool = settings["tool"]
    if tool in ("burnish", "api"):
        entry_point = ["-m", "burnish"] if tool == "burnish" else ["-c", IN_PROCESS_SCRIPT]
        command = [sys.executable, *entry_point, "train", *job_config["flags"]]
        command += ["--out", directory, "--devices", 1]
        # The default checkpoint interval is in wall time, which includes the time suspended.
        command += ["--save-every", job_config["steps"]]
        return command, {}
    if settings.get("fp32"):
        job_config = job_config | {"precision": "fp32"}
    (directory / "job.json").write_text(json.dumps(job_config))
    (directory / "settings.json").write_text(json.dumps(settings))
    if tool == "plain":
        command = [sys.executable, BENCH_DIRECTORY / "train_plain.py"]
    else:
        command = [ensure_peer_python(tool), BENCH_DIRECTORY / "train_peer.py"]
    environment = {
        "UNSLOTH_CPU_COMPILE": "1" if settings.get("compile") else "0",
        "UNSLOTH_CPU_LOAD_IN_4BIT": "1",  # Otherwise Unsloth ignores `load_in_4bit`.
    }
    return [*command, "job.json", "settings.json", directory], environment


def measure_contender(name, job_config, warmup_steps, directory, should_pause):
    """Generator for `run_round_robin`. It returns the measurements, or None if the run fails."""
    directory.mkdir()
    command, environment = prepare_command(name, job_config, directory)
    measurement = yield from measure_stepwise(command, directory, environment, should_pause)
    lines = (directory / "metrics.jsonl").read_text().splitlines() if measurement else []
    shutil.rmtree(directory)
    if not measurement:
        return None
    metrics = [json.loads(line) for line in lines]
    if "tokens" in metrics[0] and [entry["tokens"] for entry in metrics] != job_config["tokens"]:
        sys.exit("Burnish and the peers did not get the same examples.")
    wall_times = [
        entry.get("seconds") or entry["time"] - measurement.start_time for entry in metrics
    ]
    active_times = [
        wall_time - paused_seconds
        for wall_time, paused_seconds in zip_longest(
            wall_times, measurement.paused_seconds, fillvalue=0
        )
    ]
    if warmup_steps:
        timed_seconds = active_times[-1] - active_times[warmup_steps - 1]
    else:
        timed_seconds = measurement.seconds
    return {
        "speed": sum(job_config["tokens"][warmup_steps:]) / timed_seconds,
        "first": active_times[0],
        "whole": measurement.seconds,
        "peak": measurement.peak_gb,
        "trainable": metrics[0].get("trainable"),
        "losses": [round(entry["loss"], 4) for entry in metrics],
    }


def format_row(name, target, throughput_limit, results):
    """Return the table row that compares Burnish with the fastest peer in `results`."""

    def compute_mean(contender, key):
        return mean(run[key] for run in results[contender])

    peers = sorted(results.keys() - {"burnish"}, key=lambda peer: compute_mean(peer, "speed"))
    compared = [contender for contender in ["burnish", *peers[-1:]] if contender in results]

    def format_means(key, format_spec):
        means = [compute_mean(contender, key) for contender in compared]
        return " / ".join(format(value, format_spec) for value in means)

    speed, peer_speed = compute_mean(compared[0], "speed"), compute_mean(compared[-1], "speed")
    losses, peer_losses = results[compared[0]][0]["losses"], results[compared[-1]][0]["losses"]
    ratio = max_loss_difference = ""
    if len(compared) > 1:
        ratio = f"{speed / peer_speed:.2f}"
        loss_pairs = zip(losses, peer_losses, strict=True)
        max_loss_difference = f"{max(abs(loss - peer_loss) for loss, peer_loss in loss_pairs):.3f}"
    return [
        name,
        compared[-1],
        format_means("speed", ",.0f"),
        ratio,
        str(target or ""),
        f"{speed / throughput_limit:.0%}" if throughput_limit else "",
        format_means("peak", ".1f"),
        format_means("first", ".0f"),
        format_means("whole", ".0f"),
        max_loss_difference,
    ]


def measure_job(name, job, data_path, precision, options):
    """Return the throughput limit, and each contender's results from its successful rounds."""
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        job_config = prepare_job(job, data_path, precision, directory)
        arguments = [job_config[key] for key in ("model", "method", "precision", "trained_share")]
        is_supervised = "objective" not in job_config
        throughput_limit = run_machine_command("limit", *arguments) if is_supervised else None
        contenders = options.only or ["burnish", *job.peers.split()]
        should_pause = not options.apart
        for _ in range(options.rounds):
            runs = {
                contender: measure_contender(
                    contender, job_config, job.warmup_steps, directory / str(index), should_pause
                )
                for index, contender in enumerate(contenders)
            }
            for contender, result in run_round_robin(runs).items():
                if result:
                    results.setdefault(contender, []).append(result)
                    print(name, contender, json.dumps(result), file=sys.stderr, flush=True)
    return throughput_limit, results


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", help=", ".join(CPU_JOBS))
    parser.add_argument("--data", type=Path, help="the directory of the data files")
    parser.add_argument(
        "--other", action="store_true", help="each job's second file, which nothing was tuned on"
    )
    parser.add_argument(
        "--only", nargs="+", help=f"burnish; api, for burnish.train; or\n{parse_contender.__doc__}"
    )
    parser.add_argument("--steps", type=int, help="overrides each job's step count")
    parser.add_argument("--batch", type=int, help="overrides each job's batch size")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each contender; default 1")
    parser.add_argument(
        "--apart", action="store_true", help="run the contenders sequentially, to use less memory"
    )
    options = parser.parse_args()
    if unknown_jobs := set(options.jobs) - CPU_JOBS.keys():
        parser.error(f"there is no job {min(unknown_jobs)!r}; choose from {', '.join(CPU_JOBS)}")
    return options


def main():
    options = parse_arguments()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine = run_machine_command("describe")
    rows = []
    for name in options.jobs or CPU_JOBS:
        job = CPU_JOBS[name]
        if options.other and not job.alternate_data:
            print(f"{name} has no file for --other, and is skipped.", file=sys.stderr)
            continue
        job = replace(
            job,
            data=job.alternate_data if options.other else job.data,
            step_count=options.steps or job.step_count,
            batch_size=options.batch or job.batch_size,
        )
        data_path = (options.data or Path()) / job.data["data"] if job.data else None
        if data_path and not data_path.exists():
            sys.exit(
                f"{data_path} is missing. "
                "Set --data to the directory of the files in docs/speed.md."
            )
        throughput_limit, results = measure_job(name, job, data_path, machine["precision"], options)
        if results:
            rows.append(format_row(name, job.target, throughput_limit, results))
    print(f"\n{machine['name']}, {machine['precision']}. Pairs are Burnish / peer.\n")
    header = ["job", "peer", "tokens per second", "ratio", "target", "share of limit", "peak GB"]
    print_table([*header, "first step, s", "whole command, s", "largest gap in loss"], rows)


if __name__ == "__main__":
    main()
