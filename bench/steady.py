"""Measure CLI startup latency, and throughput and memory over 1,000 steps of varied lengths.

python bench/steady.py --data gsm8k-train.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from harness import print_table
from jobs import GSM8K, SMOLLM2, format_flags, run_machine_command

BURNISH_COMMAND = [sys.executable, "-m", "burnish"]
STEP_COUNT, WINDOW_STEPS = 1000, 200


def measure_latency(*arguments):
    start_time = time.perf_counter()
    subprocess.run([*BURNISH_COMMAND, *arguments], capture_output=True, check=False)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    settings = GSM8K | {"data": parser.parse_args().data}
    for arguments in ("--help", "train --help", "train --model m --data d --lr fast"):
        seconds = median(measure_latency(*arguments.split()) for _ in range(5))
        print(f"burnish {arguments}: {seconds:.2f} s")
    rss_by_window = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory, "base")
        run_directory = Path(temporary_directory, "run")
        metrics_path = run_directory / "metrics.jsonl"
        run_machine_command("make", "small", model_directory, SMOLLM2)
        settings |= {"model": model_directory, "out": run_directory}
        settings |= {"steps": STEP_COUNT, "batch": 3}
        command = [*BURNISH_COMMAND, "train", *format_flags(settings)]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                step = metrics_path.read_bytes().count(b"\n") if metrics_path.exists() else 0
                if 0 < step < STEP_COUNT:
                    rss_samples = rss_by_window.setdefault(step // WINDOW_STEPS, [])
                    rss_samples.append(process.memory_info().rss)
                time.sleep(0.5)
        metrics = [json.loads(line) for line in metrics_path.read_text().splitlines()]
    rows = []
    for start in range(0, STEP_COUNT, WINDOW_STEPS):
        end = start + WINDOW_STEPS
        window = metrics[start:end]
        seconds = window[-1]["seconds"] - window[0]["seconds"]
        tokens_per_second = sum(entry["tokens"] for entry in window[1:]) / seconds
        peak_gb = max(rss_by_window[start // WINDOW_STEPS]) / 1e9
        rows.append([f"{start + 1} to {end}", f"{tokens_per_second:,.0f}", f"{peak_gb:.2f} GB"])
    print_table(["steps", "tokens per second", "most memory"], rows)


if __name__ == "__main__":
    main()
