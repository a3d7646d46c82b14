"""Time how fast Burnish and TRL tokenize a file of chats with an assistant-only loss mask.

    python bench/prepare.py --data gsm8k-train.jsonl

Each chat has one to three of the file's question-answer pairs, made unique by a number prefix.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from harness import ensure_peer_python, measure_command, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokenize_with_burnish(chats_path):
    """Return the elapsed seconds and the token count."""
    import transformers

    from burnish import recipe
    from burnish.data.dataset import prepare_dataset
    from burnish.data.encoder import ModelLimits
    from burnish.data.inspection import inspect_sources
    from burnish.data.summary import list_dataset_warnings
    from burnish.utils.distributed import DistributedContext

    config = transformers.AutoConfig.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)  # Lazy imports are untimed, as for TRL.
    start_time = time.time()
    settings = recipe.load_recipe(None, model=MODEL, data=chats_path)
    dataset = prepare_dataset(
        settings,
        inspect_sources(settings),
        ModelLimits(8192, config.vocab_size, False),
        DistributedContext(),
    )
    print(*list_dataset_warnings(dataset))
    return time.time() - start_time, int(dataset.index["length"].sum())


def tokenize_with_trl(chats_path, process_count):
    """Return the elapsed seconds and the token count. A `process_count` of 0 is TRL's default."""
    import datasets
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    settings = trl.SFTConfig(
        "out",
        assistant_only_loss=True,
        max_length=8192,
        dataset_num_proc=int(process_count) or None,
        use_cpu=True,
        report_to="none",
    )
    start_time = time.time()
    rows = datasets.load_dataset("json", data_files=chats_path, split="train", cache_dir="cache")
    dataset = trl.SFTTrainer(model, settings, train_dataset=rows).train_dataset
    seconds = time.time() - start_time
    return seconds, sum(len(ids) for batch in dataset.iter(1000) for ids in batch["input_ids"])


WORKER_COMMANDS = {"with_burnish": tokenize_with_burnish, "with_trl": tokenize_with_trl}


def write_chats(source_path, chat_count, output_path):
    rows = [json.loads(line) for line in source_path.read_text().splitlines()]
    rng = random.Random(0)
    with output_path.open("w") as file:
        for chat_index in range(chat_count):
            messages = [
                {"role": role, "content": f"{chat_index}. {row[column]}"}
                for row in rng.sample(rows, rng.randint(1, 3))
                for role, column in (("user", "question"), ("assistant", "answer"))
            ]
            print(json.dumps({"messages": messages}), file=file)


def format_row(name, runs):
    durations, token_counts, peaks_gb = zip(*runs, strict=True)
    return [name, f"{mean(durations):.1f}", f"{token_counts[0]:,}", f"{max(peaks_gb):.2f} GB"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="with question and answer columns")
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="a substring of a contender's name")
    options = parser.parse_args()
    core_count = os.cpu_count()
    trl_command = [ensure_peer_python("trl"), __file__, "with_trl", "../chats.jsonl"]
    commands = {
        "Burnish": [sys.executable, __file__, "with_burnish", "../chats.jsonl"],
        f"TRL, {core_count} processes": [*trl_command, core_count],
        "TRL, defaults": [*trl_command, 0],
    }
    results = {name: [] for name in commands if options.only in name}
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_chats(options.data, options.chats, Path(temporary_directory, "chats.jsonl"))
        for round_index in range(options.rounds):
            for contender_index, (name, runs) in enumerate(results.items()):
                directory = Path(temporary_directory, f"{round_index}-{contender_index}")
                if measurement := measure_command(commands[name], directory):
                    seconds, token_count = json.loads((directory / "result").read_text())
                    runs.append((seconds, token_count, measurement.peak_gb))
    rows = [format_row(name, runs) for name, runs in results.items() if runs]
    print_table([f"{options.chats:,} chats", "seconds", "tokens", "largest process"], rows)


if __name__ == "__main__":
    if len(sys.argv) > 1 and sys.argv[1] in WORKER_COMMANDS:
        Path("result").write_text(json.dumps(WORKER_COMMANDS[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
