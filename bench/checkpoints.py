"""Measure the time overhead of a checkpoint, as a fraction of the default 5-minute interval.

python bench/checkpoints.py --data gsm8k-train.jsonl
"""

import argparse
import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import mean

from harness import measure_command, print_table

SAVE_INTERVAL, STEP_COUNT = 4, 13
DEFAULT_INTERVAL_SECONDS = 300


def measure_overhead(source, method):
    """Return a checkpoint's size in bytes, and the seconds that it adds to the next step."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        command = [sys.executable, "-m", "burnish", "train", "--data", source, "--out", "run"]
        command += ["--model", "HuggingFaceTB/SmolLM2-135M", "--method", method]
        command += ["--prompt", "question", "--completion", "answer"]
        measure_command([*command, "--steps", STEP_COUNT, "--save-every", SAVE_INTERVAL], directory)
        metrics = [*map(json.loads, (directory / "run/metrics.jsonl").read_text().splitlines())]
        last_checkpoint = max((directory / "run/checkpoints").iterdir())
        byte_count = sum(path.stat().st_size for path in last_checkpoint.rglob("*"))
    # Every step has the same batch. The step after a checkpoint includes the blocking part of the
    # save, and runs concurrently with the background write.
    durations = [
        (current["step"], current["seconds"] - previous["seconds"])
        for previous, current in pairwise(metrics)
    ]
    after_save_seconds = mean(seconds for step, seconds in durations if step % SAVE_INTERVAL == 1)
    base_seconds = mean(seconds for step, seconds in durations if step % SAVE_INTERVAL in (0, 3))
    return byte_count, after_save_seconds - base_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    source = json.dumps({"path": str(parser.parse_args().data.resolve()), "split": "[:8]"})
    rows = []
    for method in ("lora", "full"):
        byte_count, seconds = measure_overhead(source, method)
        fraction = seconds / DEFAULT_INTERVAL_SECONDS
        rows.append([method, f"{byte_count / 1e9:.2f} GB", f"{seconds:.2f} s", f"{fraction:.2%}"])
    print_table(["", "checkpoint", "time lost for each", "share, by default"], rows)


if __name__ == "__main__":
    main()
