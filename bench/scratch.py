"""Compare pretraining with the defaults on 70% of the tokens against a tuned AdamW on 100%.

python bench/scratch.py --data scitldr-train.jsonl --text "{{ source | join(' ') }}"
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import tokenizers
import transformers
from harness import print_table

import burnish
from burnish.data.row_template import render_row_template

MODEL_CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def train_tokenizer(texts, directory):
    """Use a small vocabulary, so that most parameters are in the layers, not the embeddings."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 2048, special_tokens=["<end>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.save_pretrained(directory)


def read_texts(path, row_template):
    content = path.read_text()
    if not row_template:
        return [content]
    return [render_row_template(row_template, json.loads(line)) for line in content.splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--text", help="a template over a JSONL file's rows")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-3, 2e-3, 4e-3])
    parser.add_argument(
        "--also", type=json.loads, nargs="*", default=[], help="JSON overrides of the defaults"
    )
    options = parser.parse_args()
    texts = read_texts(options.data, options.text)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        train_tokenizer(texts, directory)
        settings = {"model": "llama", "scratch": True, "model_config": MODEL_CONFIG}
        settings |= {"tokenizer": directory, "out": f"{directory}/run", "max_length": 128}
        settings |= {"data": [{"text": text} for text in texts], "eval_data": 0.04, "compile": True}

        def measure_eval_loss(name, steps, **overrides):
            with contextlib.redirect_stdout(io.StringIO()):
                run = burnish.train(**settings, **overrides, steps=steps, restart=True)
            token_count = sum(entry.get("tokens", 0) for entry in run.metrics)
            eval_loss = run.metrics[-1]["eval_loss"]
            summary = f"lr {run.recipe.lr:g}, {run.recipe.schedule}, warmup {run.recipe.warmup}"
            rows.append([name, summary, f"{token_count:,}", f"{eval_loss:.3f}"])
            print(rows[-1], flush=True)
            return eval_loss

        adamw_settings = {"optimizer": "adamw", "betas": (0.9, 0.95), "weight_decay": 0.1}
        adamw_settings |= {"schedule": "cosine", "warmup": options.steps // 10}
        loss_by_lr = {
            lr: measure_eval_loss("AdamW", options.steps, **adamw_settings, lr=lr)
            for lr in options.rates
        }
        if loss_by_lr:
            best_lr = min(loss_by_lr, key=loss_by_lr.get)
            for schedule in ("linear", "wsd"):
                overrides = adamw_settings | {"schedule": schedule, "lr": best_lr}
                measure_eval_loss("AdamW", options.steps, **overrides)
        for overrides in ({}, *options.also):
            measure_eval_loss(f"defaults {overrides or ''}", options.steps * 7 // 10, **overrides)
    print_table(["", "settings", "tokens", "held-out loss"], rows)


if __name__ == "__main__":
    main()
