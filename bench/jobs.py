"""Job definitions of the training benchmarks, and the token sequences that every tool trains on."""

import json
import random
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import BENCH_DIRECTORY

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
GSM8K = {"data": "gsm8k-train.jsonl", "prompt": "question", "completion": "answer"}
MTS_DIALOG = {"data": "mts-dialog-train.csv", "prompt": "dialogue", "completion": "section_text"}
SHAKESPEARE = {"data": "shakespeare.txt"}
ABSTRACT_TEMPLATE = "{{ source | join(' ') }}"
SCITLDR_ABSTRACTS = {"data": "scitldr-train.jsonl", "text": ABSTRACT_TEMPLATE, "join": True}
SCITLDR_SUMMARIES = {
    "data": "scitldr-train.jsonl",
    "prompt": ABSTRACT_TEMPLATE,
    "completion": "{{ target[0] }}",
}


@dataclass(frozen=True)
class Job:
    model: str  # A Hub repo ID, a directory, or a key of `machine.MODEL_CONFIGS`.
    data: dict | None  # None generates sequences of RANDOM_SEQUENCE_LENGTH random tokens.
    alternate_data: dict | None  # For --other: a similar dataset, not used in performance tuning.
    peers: str  # Their fastest settings, space-separated, in the format of `train.parse_contender`.
    target: float | None = None
    method: str = "lora"
    batch_size: int = 16
    step_count: int = 8
    warmup_steps: int = 3  # These are not timed. With 0, the command is timed end to end.
    compile: bool | None = True  # Burnish's default for a longer run.
    recipe_settings: dict = field(default_factory=dict)
    min_gpu_gb: int = 0  # gpu.py skips the job on a GPU with less free memory.


_LORA = Job(SMOLLM2, GSM8K, GSM8K | {"data": "gsm8k-test.jsonl"}, "unsloth:4:compile", 2.5)
_CHAT = replace(_LORA, model=f"{SMOLLM2}-Instruct", alternate_data=None)
_PAIRS = replace(
    _CHAT,
    data={"data": "instructions.json"},
    step_count=5,
    warmup_steps=2,
    recipe_settings={"objective": "dpo"},
)
_TEXT = Job(
    SMOLLM2,
    SHAKESPEARE,
    SCITLDR_ABSTRACTS,
    "unsloth:2:compile",
    2,
    "full",
    batch_size=8,
    step_count=6,
    warmup_steps=2,
)
CPU_JOBS = {
    "lora": replace(_LORA, step_count=12),
    "full": replace(_LORA, method="full", target=2),
    "nf4": replace(
        _LORA, peers="unsloth:4:compile trl:2", step_count=7, recipe_settings={"quantize": "nf4"}
    ),
    "int8": replace(_LORA, peers="trl:2", step_count=6, recipe_settings={"quantize": "int8"}),
    "chats": replace(
        _CHAT,
        data={"data": "instructions.json"},
        peers="unsloth:8:compile",
        target=3.5,
        step_count=15,
    ),
    "unrelated-chats": replace(_CHAT, data=MTS_DIALOG, peers="unsloth:2:compile", step_count=6),
    "agent": replace(
        _CHAT,
        data={"data": "retail-agent.jsonl"},
        alternate_data={"data": "glaive-tools.json"},
        peers="unsloth:1:compile",
        target=4,
        batch_size=4,
        step_count=2,
        warmup_steps=1,
        recipe_settings={"chat_template": "chatml", "overflow": "skip"},
    ),
    "pythia": replace(
        _TEXT,
        model="EleutherAI/pythia-160m",
        peers="unsloth:1:compile:fp32",  # In bf16, the peer's loss has an error of 0.5.
        batch_size=1,
        step_count=4,
        recipe_settings={"context": 4096, "rope": "none", "max_length": 4096},
    ),
    "gpt2": replace(_TEXT, model="distilbert/distilgpt2", recipe_settings={"max_length": 512}),
    "scratch": replace(
        _TEXT,
        model="small",
        step_count=20,
        recipe_settings={"scratch": True, "optimizer": "adamw", "max_length": 512},
    ),
    "t5": Job(
        "google/flan-t5-small",
        SCITLDR_SUMMARIES,
        MTS_DIALOG,
        "trl:2",
        2,
        recipe_settings={"overflow": "trim"},
    ),
    "1b": replace(
        _LORA,
        model="1b",
        peers="unsloth:8:compile",
        target=1.7,
        batch_size=8,
        step_count=5,
        warmup_steps=2,
    ),
    "moe": replace(
        _CHAT,
        model="ibm-granite/granite-3.1-1b-a400m-instruct",
        data={"data": "instructions.json"},
        alternate_data=GSM8K,
        peers="unsloth:8",
        step_count=3,
        warmup_steps=1,
    ),
    "qwen3.5": replace(
        _LORA,
        model="qwen3.5-0.8b",
        peers="unsloth:2",
        batch_size=4,
        step_count=4,
        warmup_steps=1,
    ),
    "dpo": replace(_PAIRS, peers="unsloth:4:compile unsloth:8:compile", target=3),
    "dpo-long": replace(
        _PAIRS,
        data={"data": "orca-pairs.jsonl"},
        peers="unsloth:1:compile trl:1",
        target=2.5,
        batch_size=2,
        step_count=4,
        warmup_steps=1,
    ),
    "kto": replace(
        _PAIRS,
        peers="unsloth:4:compile",
        step_count=4,
        target=2,
        recipe_settings={"objective": "kto"},
    ),
    "distill": replace(
        _PAIRS,
        alternate_data=GSM8K,
        peers="unsloth:8:compile trl:8",
        target=2,
        recipe_settings={"objective": "distill", "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    ),
    "command": replace(
        _LORA,
        peers="unsloth:4:compile unsloth:4",
        target=1.8,
        step_count=30,
        warmup_steps=0,
        compile=None,
    ),
}
CPU_JOBS["1b-int8"] = replace(
    CPU_JOBS["1b"], peers="", target=None, recipe_settings={"quantize": "int8"}
)
_RANDOM = Job("qwen3-0.6b", None, None, "unsloth:16", step_count=20, warmup_steps=4, compile=None)
_FULL = replace(_RANDOM, method="full", step_count=16, min_gpu_gb=14)
_LARGE = replace(
    _RANDOM, model="llama3-8b", peers="unsloth:4", step_count=7, warmup_steps=2, min_gpu_gb=70
)
_SHORT_SEQUENCES = replace(_RANDOM, data=GSM8K, step_count=100, warmup_steps=20)
CUDA_JOBS = {  # A target is tokens per second on an H100, or a ratio to the peer.
    "qwen3-0.6b": replace(_RANDOM, target=110_000),
    "gsm8k": replace(_SHORT_SEQUENCES, target=3),
    "gsm8k-nf4": replace(_SHORT_SEQUENCES, recipe_settings={"quantize": "nf4"}),
    "retail-agent": replace(
        _RANDOM,
        data={"data": "retail-agent.jsonl"},
        peers="unsloth:2",
        target=4,
        batch_size=8,
        step_count=7,
        warmup_steps=2,
        recipe_settings={"chat_template": "chatml", "tokenizer": f"{SMOLLM2}-Instruct"},
    ),
    "dpo": replace(
        _RANDOM,
        data={"data": "orca-pairs.jsonl"},
        peers="unsloth:4 trl:4",
        target=2.5,
        recipe_settings={
            "objective": "dpo",
            "chat_template": "chatml",
            "tokenizer": f"{SMOLLM2}-Instruct",
        },
    ),
    "qwen2.5-0.5b": replace(_FULL, model="qwen2.5-0.5b", target=150_000),
    "qwen2.5-1.5b": replace(_FULL, model="qwen2.5-1.5b", target=60_000, min_gpu_gb=40),
    "qwen3.5-4b": replace(_LARGE, model="qwen3.5-4b", target=2.5, min_gpu_gb=40),
    "qwen3-30b-a3b-nf4": replace(
        _LARGE, model="qwen3-30b-a3b", target=2.5, recipe_settings={"quantize": "nf4"}
    ),
    "llama3-8b": replace(_LARGE, target=18_000),
    "llama3-8b-nf4": replace(_LARGE, target=16_000, recipe_settings={"quantize": "nf4"}),
}
RANDOM_SEQUENCE_LENGTH = 1024


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_machine_command(*arguments):
    """Run machine.py with `arguments` in a subprocess, and parse its JSON output."""
    return json.loads(run_python(BENCH_DIRECTORY / "machine.py", *arguments))


def describe_gpu():
    machine = run_machine_command("describe")
    if machine["type"] != "cuda":
        sys.exit("torch finds no GPU.")
    return machine


def format_flags(settings):
    flags = []
    for key, value in settings.items():
        if value is not None:
            flags += [f"--{key}", str(value)]
    return flags


def generate_random_examples(model_directory, example_count):
    """Return each example's records, as `read_examples` does."""
    rng = random.Random(0)
    config = json.loads(Path(model_directory, "config.json").read_text())
    vocabulary = range(100, config["vocab_size"])
    loss_mask = [index > 0 for index in range(RANDOM_SEQUENCE_LENGTH)]
    return [
        [{"input_ids": rng.choices(vocabulary, k=RANDOM_SEQUENCE_LENGTH), "trained": loss_mask}]
        for _ in range(example_count)
    ]


def read_examples(settings):
    """Return each example's records from `burnish preview`: one, or a pair's two."""
    output = run_python("-m", "burnish", "preview", "--json", *format_flags(settings))
    examples = defaultdict(list)
    for index, record in enumerate(map(json.loads, output.splitlines())):
        examples[record.get("example", index)].append(record)
    return [*examples.values()]


def write_sequences(records, path):
    with path.open("w") as file:
        for record in records:
            pairs = zip(record["input_ids"], record["trained"], strict=True)
            labels = [token_id if is_trained else -100 for token_id, is_trained in pairs]
            print(json.dumps({"input_ids": record["input_ids"], "labels": labels}), file=file)


def prepare_job(job, data_path, precision, directory):
    """Write the pre-tokenized data for the peers to `directory`, and return the job's config.

    The config holds Burnish's settings and flags, and the values that the peer scripts read.
    """
    model = job.model
    if "/" not in model:
        model = directory / "base"
        run_machine_command("make", job.model, model, SMOLLM2)
    example_count = job.step_count * job.batch_size
    sequences_path = directory / "examples.jsonl"
    settings = {"model": str(model), **job.recipe_settings}
    if job.data:
        settings |= job.data | {"data": str(Path(data_path).resolve()), "shuffle": False}
        examples = read_examples(settings)[:example_count]
    else:
        settings |= {"data": str(sequences_path), "shuffle": False}
        examples = generate_random_examples(model, example_count)
    records = [record for example in examples for record in example]
    write_sequences(records, sequences_path)
    if "scratch" in settings:
        lr = 1e-3
    elif settings.get("objective") in ("dpo", "kto"):
        lr = 2e-5
    elif job.method == "lora":
        lr = 2e-4
    else:
        lr = 2e-5
    settings |= {"method": job.method, "batch": job.batch_size, "steps": job.step_count, "lr": lr}
    burnish_settings = settings | {"compile": job.compile, "schedule": "constant", "warmup": 0}
    lengths = [sum(len(record["input_ids"]) for record in example) for example in examples]
    batch_starts = range(0, example_count, job.batch_size)
    return settings | {
        "flags": format_flags(burnish_settings),
        "rank": 16,
        "precision": precision,
        "examples": str(sequences_path),
        "tokens": [sum(lengths[start : start + job.batch_size]) for start in batch_starts],
        "trained_share": sum(sum(record["trained"]) for record in records) / sum(lengths),
    }
