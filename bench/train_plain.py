"""Train one job with a minimal transformers and peft loop, for `train.py --only plain:N`.

Usage: python train_plain.py JOB.json SETTINGS.json OUT. Writes OUT/metrics.jsonl.
"""

import json
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

job, settings = (json.loads(Path(path).read_text()) for path in sys.argv[1:3])
output_directory = Path(sys.argv[3])
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32

weight_dtype = dtype if job["method"] == "lora" else torch.float32
model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=weight_dtype)
model = model.to(device)
if job["method"] == "lora":
    lora_config = peft.LoraConfig(
        r=job["rank"], lora_alpha=2 * job["rank"], target_modules="all-linear"
    )
    model = peft.get_peft_model(model, lora_config)
model.train()
forward = torch.compile(model, dynamic=True) if settings["compile"] else model
trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trainable_parameters, job["lr"], weight_decay=0, fused=True)


def pad_column(rows, key, pad_value):
    tensors = [torch.tensor(row[key]) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=pad_value).to(device)


rows = [json.loads(line) for line in Path(job["examples"]).read_text().splitlines()]
for start in range(0, job["steps"] * job["batch"], job["batch"]):
    batch = rows[start : start + job["batch"]]
    trained_token_count = sum(label != -100 for row in batch for label in row["labels"])
    step_loss = 0
    for offset in range(0, len(batch), settings["micro_batch"]):
        micro_batch = batch[offset : offset + settings["micro_batch"]]
        input_ids = pad_column(micro_batch, "input_ids", 0)
        labels = pad_column(micro_batch, "labels", -100)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = forward(input_ids, labels=labels, use_cache=False).loss
        loss = loss * (labels != -100).sum() / trained_token_count
        loss.backward()
        step_loss += loss.detach()
    torch.nn.utils.clip_grad_norm_(trainable_parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    with (output_directory / "metrics.jsonl").open("a") as file:
        print(json.dumps({"loss": float(step_loss), "time": time.time()}), file=file)
model.save_pretrained(output_directory / "model")
