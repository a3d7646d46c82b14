"""Time `burnish eval` and TRL's evaluation end to end, on the same rows.

python bench/evaluate.py --data gsm8k-test.jsonl
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import BENCH_DIRECTORY, ensure_peer_python, measure_command, print_table
from jobs import CPU_JOBS, SMOLLM2, prepare_job, run_machine_command


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=83, help="the row count divided by 16")
    parser.add_argument("--batches", type=int, nargs="+", default=[1], help="TRL's batch sizes")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        job = replace(CPU_JOBS["full"], step_count=options.steps)
        precision = run_machine_command("describe")["precision"]
        job_config = prepare_job(job, options.data, precision, directory)
        (directory / "job.json").write_text(json.dumps(job_config))
        eval_arguments = ["eval", SMOLLM2, "--data", job_config["examples"], "--json"]
        commands = {"Burnish": [sys.executable, "-m", "burnish", *eval_arguments]}
        for batch_size in options.batches:
            settings_path = directory / f"{batch_size}.json"
            settings_path.write_text(json.dumps({"tool": "trl", "evaluate": batch_size}))
            arguments = BENCH_DIRECTORY / "train_peer.py", "job.json", settings_path.name, "out"
            commands[f"TRL, batches of {batch_size}"] = [ensure_peer_python("trl"), *arguments]
        for name, command in commands.items():
            measurement = measure_command(command, directory)
            loss = json.loads((directory / "log.txt").read_text().splitlines()[-1])["loss"]
            rows.append(
                [name, f"{measurement.seconds:.1f}", f"{measurement.peak_gb:.2f} GB", f"{loss:.4f}"]
            )
            print(rows[-1], file=sys.stderr, flush=True)
    print(f"{sum(job_config['tokens']):,} tokens\n")
    print_table(["", "seconds", "peak memory", "loss"], rows)


if __name__ == "__main__":
    main()
