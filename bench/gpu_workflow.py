"""Train, resume, evaluate and export a full-size model on a GPU through the CLI.

Usage: python gpu_workflow.py --data DIRECTORY, which holds gsm8k-train.jsonl. The model has random
weights and the Qwen3-0.6B architecture. The runs use the GPU concurrently, so nothing is timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import print_table
from jobs import GSM8K, SMOLLM2, describe_gpu, format_flags, run_machine_command

STEP_COUNT, INTERRUPTED_STEP = 100, 30
MIN_GPU_GB = 40  # For three concurrent runs.


def start_command(*arguments, **environment):
    command = [sys.executable, "-m", "burnish", *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def run_command(*arguments, **environment):
    process = start_command(*arguments, **environment)
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"burnish {arguments[0]} failed with exit code {process.returncode}.")
    return output


def read_metric(run_directory, key):
    path = run_directory / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry[key] for entry in map(json.loads, lines) if key in entry]


def check_workflow(data_path, directory):
    """Return a (description, difference, tolerance) tuple for each check."""
    run_machine_command("make", "qwen3-0.6b", directory / "base", SMOLLM2)
    settings = GSM8K | {"model": directory / "base", "data": data_path, "steps": STEP_COUNT}
    settings |= {"eval_data": 0.02, "devices": 1}
    train_arguments = ["train", *format_flags(settings), "--out"]
    baseline_run = directory / "run"
    resumed_run = directory / "resumed"
    portable_run = directory / "portable"

    def train_and_evaluate():
        run_command(*train_arguments, baseline_run)
        generation_flags = "--generate", "--limit", 4, "--max-new-tokens", 8, "--json"
        answers = json.loads(run_command("eval", baseline_run, *generation_flags))["answers"]
        return answers, json.loads(run_command("eval", baseline_run, "--json"))["loss"]

    def train_with_interruption():
        process = start_command(*train_arguments, resumed_run)
        while len(read_metric(resumed_run, "loss")) < INTERRUPTED_STEP and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
        process.communicate()
        if "Resuming" not in run_command(*train_arguments, resumed_run):
            sys.exit("The interrupted run did not resume from a checkpoint.")

    with ThreadPoolExecutor() as executor:
        evaluation = executor.submit(train_and_evaluate)
        interruption = executor.submit(train_with_interruption)
        run_command(*train_arguments, portable_run, "--no-merge", BURNISH_DISABLE_KERNELS="all")
        interruption.result()
        answers, eval_loss = evaluation.result()

    losses = read_metric(baseline_run, "loss")
    print(f"Loss {losses[0]:.3f} at step 1, {losses[-1]:.3f} at step {len(losses)}.")

    def compute_loss_difference(run_directory):
        loss_pairs = zip(losses, read_metric(run_directory, "loss"), strict=True)
        return max(abs(expected - actual) for expected, actual in loss_pairs)

    eval_loss_difference = abs(eval_loss - read_metric(baseline_run, "eval_loss")[-1])
    return [
        ("losses, against the portable kernels", compute_loss_difference(portable_run), 0.02),
        ("losses of a resumed run", compute_loss_difference(resumed_run), 0),
        ("eval loss of the saved model", eval_loss_difference, 0.02),
        ("missing generated answers", 4 - len(answers), 0),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path())
    data_path = parser.parse_args().data.resolve() / GSM8K["data"]
    if not data_path.exists():
        print(f"The workflow check is skipped: {data_path} is missing.")
        return
    if describe_gpu()["free_gb"] < MIN_GPU_GB:
        print(f"The workflow check is skipped: it needs {MIN_GPU_GB} GB of free GPU memory.")
        return
    with tempfile.TemporaryDirectory() as directory:
        results = check_workflow(data_path, Path(directory))
    rows = [
        [name, f"{difference:.4f}", f"{tolerance:g}"] for name, difference, tolerance in results
    ]
    print_table(["check", "largest difference", "limit"], rows)
    if not all(difference <= tolerance for _, difference, tolerance in results):
        sys.exit("A difference exceeds its limit.")


if __name__ == "__main__":
    main()
