"""Check that a change leaves the losses and final weights of seeded runs bit-identical.

    python bench/reference_runs.py record before.json     # at the earlier commit
    python bench/reference_runs.py compare before.json    # at the later commit, on the same machine

Rounding differs between CPUs, so no record is kept in the repository.
"""

import argparse
import contextlib
import hashlib
import io
import json
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

import burnish

MODEL_DIMENSIONS = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": 257,
}
MODEL_CONFIGS = {
    "llama": MODEL_DIMENSIONS | {"intermediate_size": 128, "num_key_value_heads": 2},
    "t5": MODEL_DIMENSIONS | {"d_kv": 16, "d_ff": 128, "decoder_start_token_id": 0},
}
JOBS = {
    "lora": {"lora": {"dropout": 0.1}},
    "full": {"method": "full"},
    "full-bf16": {"method": "full", "precision": "bf16"},
    "nf4": {"quantize": "nf4"},
    "t5": {"model": "t5"},
    "ddp": {"devices": 2, "parallel": "ddp"},
    "fsdp": {"devices": 2, "parallel": "fsdp", "method": "full"},
    "pipeline": {"devices": 2, "parallel": "pipeline", "method": "full"},
}


def create_models():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["</s>", *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    for name, settings in MODEL_CONFIGS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, eos_token_id=0, **settings)
        if config.is_encoder_decoder:
            auto_class = transformers.AutoModelForSeq2SeqLM
        else:
            auto_class = transformers.AutoModelForCausalLM
        auto_class.from_config(config).save_pretrained(name)
        tokenizer.save_pretrained(name)


def run_job(name):
    rows = [
        {
            "prompt": f"What is the square of {number}?",
            "completion": f" {number**2}" * (1 + number % 3),
        }
        for number in range(40)
    ]
    settings = {"model": "llama", "data": rows, "eval_data": 0.1}
    settings |= {"batch": 6, "steps": 8, "lr": 0.003}
    settings |= {"device": "cpu", "precision": "fp32", "compile": False, "out": f"runs/{name}"}
    with contextlib.redirect_stdout(io.StringIO()):
        run = burnish.train(**settings | JOBS[name])
    losses = [entry.get("loss", entry.get("eval_loss")) for entry in run.metrics]
    weights = (run.model / "model.safetensors").read_bytes()
    return {"losses": losses, "weights": hashlib.sha256(weights).hexdigest()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        create_models()
        results = {name: run_job(name) for name in JOBS}
    if options.action == "record":
        options.path.write_text(json.dumps(results, indent=1))
        return
    expected = json.loads(options.path.read_text())
    mismatched_jobs = [name for name in JOBS if results[name] != expected[name]]
    print(f"{len(JOBS) - len(mismatched_jobs)} of {len(JOBS)} jobs are bit-identical.")
    sys.exit(f"Different: {', '.join(mismatched_jobs)}" if mismatched_jobs else 0)


if __name__ == "__main__":
    main()
