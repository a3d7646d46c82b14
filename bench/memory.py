"""Compare the memory estimate with the measured peak, with and without a low `memory` limit.

python bench/memory.py --data gsm8k-train.jsonl --text shakespeare.txt
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from harness import measure_command, print_table

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def create_job_flags(options):
    gsm8k = ["--data", options.data.resolve(), "--prompt", "question", "--completion", "answer"]
    text = ["--data", options.text.resolve()]
    long_context = ["--model", SMOLLM2, *text, "--max-length", 2048, "--batch", 2, "--steps", 4]
    full = ["--method", "full"]
    return {
        "SmolLM2, LoRA, 2,048 tokens": long_context,
        "the same, `memory: 2GB`": [*long_context, "--memory", "2GB"],
        "SmolLM2, LoRA, GSM8K": ["--model", SMOLLM2, *gsm8k, "--steps", 20],
        "SmolLM2, all weights, GSM8K": ["--model", SMOLLM2, *gsm8k, *full, "--steps", 6],
        "SmolLM2, `nf4`, GSM8K": ["--model", SMOLLM2, *gsm8k, "--quantize", "nf4", "--steps", 4],
        "distilgpt2, all weights, 512 tokens": [
            *("--model", "distilbert/distilgpt2", *text, *full),
            *("--max-length", 512, "--batch", 8, "--steps", 4),
        ],
        "flan-t5-small, LoRA, GSM8K": ["--model", "google/flan-t5-small", *gsm8k, "--steps", 6],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--only", default="", help="a regular expression that selects job names")
    options = parser.parse_args()
    rows = []
    for name, flags in create_job_flags(options).items():
        if not re.search(options.only, name):
            continue
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            command = [sys.executable, "-m", "burnish", "train", *flags, "--out", "run"]
            if not (measurement := measure_command(command, directory)):
                continue
            log = (directory / "log.txt").read_text()
            metrics = [*map(json.loads, (directory / "run/metrics.jsonl").read_text().splitlines())]
        print(
            log, [entry["memory_gb"] for entry in metrics], measurement, file=sys.stderr, flush=True
        )
        estimate_gb = float(re.search(r"about ([\d.]+) GB", log)[1])
        checkpointing = re.search(r"gradient checkpointing in up to (\d+ of \d+) layers", log)
        seconds = metrics[-1]["seconds"] - metrics[0]["seconds"]
        tokens_per_second = sum(entry["tokens"] for entry in metrics[1:]) / seconds
        rows.append(
            [
                name,
                checkpointing[1] if checkpointing else "0",
                f"{estimate_gb:.2f} GB",
                f"{measurement.peak_gb:.2f} GB",
                f"{estimate_gb / measurement.peak_gb - 1:+.0%}",
                f"{tokens_per_second:,.0f}",
                f"{metrics[-1]['loss']:.4f}",
            ]
        )
    header = ["", "checkpointed layers", "estimate", "peak", "error"]
    print_table([*header, "tokens per second", "last loss"], rows)


if __name__ == "__main__":
    main()
