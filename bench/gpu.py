"""Benchmark Burnish and its peers on one GPU, on the same examples in the same order.

The models have published architectures and random weights; only SmolLM2's tokenizers are
downloaded. A job is skipped if its file is not in --data, or if the GPU has too little free memory.
Each contender has exclusive use of the GPU, while the next contenders import their libraries.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from harness import BENCH_DIRECTORY, ensure_peer_python, print_table
from jobs import CUDA_JOBS, SMOLLM2, describe_gpu, prepare_job, run_machine_command
from train import parse_contender

UNTIMED_STEP_COUNT = 5  # At the end of each run; three of them are profiled.
PRELOADED_COUNT = 3


@dataclass
class Contender:
    job_name: str
    name: str
    job_config: dict  # From `jobs.prepare_job`.
    directory: Path
    process: subprocess.Popen | None = None

    def start_process(self, options):
        """Start the process, which imports its libraries and then waits for a line on stdin."""
        self.directory.mkdir()
        environment = {"UNSLOTH_DISABLE_STATISTICS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        tool, _, disabled_kernels = self.name.partition(":")
        if tool == "burnish":
            environment["BURNISH_DISABLE_KERNELS"] = disabled_kernels
            command = [sys.executable, BENCH_DIRECTORY / "gpu_worker.py", self.job_config["steps"]]
            command += ["train", *self.job_config["flags"], "--out", "run", "--devices", 1]
        else:
            (self.directory / "job.json").write_text(json.dumps(self.job_config))
            settings = parse_contender(self.name) | {"waits_for_stdin": True, "saves": False}
            (self.directory / "settings.json").write_text(json.dumps(settings))
            (self.directory / "run").mkdir()
            python = shlex.split(options.peer_python or "")
            if not python:
                python = [ensure_peer_python(tool, uses_cuda=True)]
            command = [*python, BENCH_DIRECTORY / "train_peer.py"]
            command += ["job.json", "settings.json", "run"]
        with (self.directory / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, command)],
                cwd=self.directory,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def measure_run(self, warmup_steps):
        start_time = time.monotonic()
        self.process.communicate(b"\n")
        log = (self.directory / "log.txt").read_text()
        if self.process.returncode:
            print(f"{self.job_name}, {self.name} failed: {log[-2500:]}", flush=True)
            return None
        lines = (self.directory / "run/metrics.jsonl").read_text().splitlines()
        timed_step_count = self.job_config["steps"] - UNTIMED_STEP_COUNT
        metrics = [json.loads(line) for line in lines][:timed_step_count]
        token_counts = self.job_config["tokens"][: len(metrics)]
        if "tokens" in metrics[0] and [entry["tokens"] for entry in metrics] != token_counts:
            sys.exit("Burnish and the peers did not get the same examples.")
        timestamps = [entry.get("seconds") or entry["time"] for entry in metrics]
        timed_seconds = timestamps[-1] - timestamps[warmup_steps - 1]
        summary = dict(re.findall(r"(?m)^(Engine|Plan|Memory) +(.*)", log))
        profile_path = self.directory / "profile.txt"
        return {
            "speed": sum(token_counts[warmup_steps:]) / timed_seconds,
            "peak": max(entry["memory_gb"] for entry in metrics),
            "seconds": time.monotonic() - start_time,
            "losses": [round(entry["loss"], 4) for entry in metrics],
            "summary": summary,
            "profile": profile_path.read_text() if profile_path.exists() else "",
        }


def create_contenders(jobs, options, precision, directory):
    def create_model(name):
        return run_machine_command("make", name, directory / name, SMOLLM2)

    def create_job_contenders(name):
        job = jobs[name]
        job_directory = directory / f"job-{name}"
        job_directory.mkdir()
        step_count = job.step_count + UNTIMED_STEP_COUNT
        job = replace(job, model=str(directory / job.model), step_count=step_count)
        data_path = options.data / job.data["data"] if job.data else None
        job_config = prepare_job(job, data_path, precision, job_directory)
        peers = job.peers.split() if options.peers else []
        return [
            Contender(name, contender, job_config, job_directory / str(index))
            for index, contender in enumerate(options.only or ["burnish", *peers])
        ]

    with ThreadPoolExecutor() as executor:
        list(executor.map(create_model, {job.model for job in jobs.values()}))
        groups = executor.map(create_job_contenders, jobs)
        return [contender for group in groups for contender in group]


def format_row(name, job, results):
    """Return the table row that compares Burnish with the fastest peer in `results`."""
    peers = sorted(results.keys() - {"burnish"}, key=lambda peer: results[peer]["speed"])
    compared = [
        results[contender] for contender in ["burnish", *peers[-1:]] if contender in results
    ]
    estimate = re.match(r"about ([\d.]+) GB", compared[0]["summary"].get("Memory", ""))
    loss_pairs = zip(compared[0]["losses"], compared[-1]["losses"], strict=True)
    max_loss_difference = max(abs(loss - peer_loss) for loss, peer_loss in loss_pairs)
    return [
        name,
        peers[-1] if peers else "",
        " / ".join(f"{result['speed']:,.0f}" for result in compared),
        f"{compared[0]['speed'] / compared[-1]['speed']:.2f}" if len(compared) > 1 else "",
        f"{job.target:,}" if job.target else "",
        " / ".join(f"{result['peak']:.1f}" for result in compared),
        estimate[1] if estimate else "",
        f"{max_loss_difference:.3f}" if len(compared) > 1 else "",
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(CUDA_JOBS)}")
    parser.add_argument("--data", type=Path, default=Path(), help="the data files' directory")
    parser.add_argument("--peers", action="store_true", help="also run each job's peers")
    parser.add_argument(
        "--only", nargs="+", help="burnish[:DISABLED_KERNELS], or unsloth|trl[:MICRO_BATCH]"
    )
    parser.add_argument("--peer-python", help="an interpreter that has the peers installed")
    parser.add_argument("--to", type=Path, help="a JSON file for all results")
    options = parser.parse_args()
    if unknown_jobs := set(options.jobs) - CUDA_JOBS.keys():
        parser.error(f"there is no job {min(unknown_jobs)!r}; choose from {', '.join(CUDA_JOBS)}")
    return options


def main():
    options = parse_arguments()
    jobs, results = {}, {}
    machine = describe_gpu()
    print(f"{machine['name']}, {machine['precision']}", flush=True)
    for name in options.jobs or CUDA_JOBS:
        job = CUDA_JOBS[name]
        if job.data and not (options.data / job.data["data"]).exists():
            print(f"{name} is skipped: {options.data / job.data['data']} is missing.")
        elif machine["free_gb"] < job.min_gpu_gb:
            print(f"{name} is skipped: it needs {job.min_gpu_gb} GB of free GPU memory.")
        else:
            jobs[name] = job
    with tempfile.TemporaryDirectory() as directory:
        contenders = create_contenders(jobs, options, machine["precision"], Path(directory))
        try:
            for index, contender in enumerate(contenders):
                for upcoming in contenders[index : index + PRELOADED_COUNT]:
                    if not upcoming.process:
                        upcoming.start_process(options)
                result = contender.measure_run(jobs[contender.job_name].warmup_steps)
                if not result:
                    continue
                results.setdefault(contender.job_name, {})[contender.name] = result
                print(
                    f"\n{contender.job_name}, {contender.name}: {result['speed']:,.0f} tokens/s, "
                    f"{result['peak']:.1f} GB, {result['seconds']:.0f} s in all",
                    *result["summary"].values(),
                    *result["profile"].splitlines()[:13],
                    sep="\n  ",
                    flush=True,
                )
                if options.to:
                    options.to.write_text(json.dumps(results))
        finally:
            for contender in contenders:
                if contender.process:
                    contender.process.kill()
    print("\nPairs are Burnish / peer.\n")
    header = ["job", "peer", "tokens per second", "ratio", "target", "peak GB", "estimate, GB"]
    rows = [format_row(name, jobs[name], results[name]) for name in results]
    print_table([*header, "largest gap in loss"], rows)
    if sum(map(len, results.values())) < len(contenders):
        sys.exit("Some contenders failed.")


if __name__ == "__main__":
    main()
