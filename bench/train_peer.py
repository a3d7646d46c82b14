"""Train one job with TRL or Unsloth, in that peer's virtual environment.

Usage: python train_peer.py JOB.json SETTINGS.json OUT. Writes OUT/metrics.jsonl. If the setting
`evaluate` holds a batch size, prints the evaluation loss instead of training.
"""

import json
import os
import sys
import time
from pathlib import Path

job, settings = (json.loads(Path(path).read_text()) for path in sys.argv[1:3])
output_directory = Path(sys.argv[3])

if settings["tool"] == "unsloth":
    if job.get("teacher"):
        os.environ["UNSLOTH_RETURN_LOGITS"] = "1"
    import unsloth  # Must come before transformers and trl, which it patches.

import peft
import torch
import transformers
from peer_trainers import create_trainer

dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
lora_settings = {"r": job["rank"], "lora_alpha": 2 * job["rank"], "lora_dropout": 0.0}
uses_checkpointing = settings.get("recompute", True)
quantize = job.get("quantize")
is_encoder_decoder = transformers.AutoConfig.from_pretrained(job["model"]).is_encoder_decoder
if is_encoder_decoder:
    model_class = transformers.AutoModelForSeq2SeqLM
    lora_settings["task_type"] = "SEQ_2_SEQ_LM"
else:
    model_class = transformers.AutoModelForCausalLM


def select_targets(model):
    """Burnish's default: all linear layers but the head and the routers, and the fused experts."""
    if model.config.model_type not in ("granitemoe", "qwen3_moe", "qwen3_5_text"):
        return {}  # The peers' defaults are the same.
    layer_names = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and "router" not in name
    }
    expert_names = {
        ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and "conv1d" not in name
    }
    return {
        "target_modules": sorted(layer_names - {"lm_head"}),
        "target_parameters": sorted(expert_names),
    }


def load_unsloth_model():
    checkpointing = "unsloth" if uses_checkpointing else False
    loader = unsloth.FastLanguageModel
    model, tokenizer = loader.from_pretrained(
        job["model"],
        dtype=dtype,
        max_seq_length=max(2048, *(len(row["input_ids"]) for row in rows)),
        load_in_4bit=quantize == "nf4",
        load_in_8bit=quantize == "int8",
        full_finetuning=job["method"] == "full",
        use_gradient_checkpointing=checkpointing,
        use_exact_model_name=True,
    )
    if job["method"] == "lora":
        model = loader.get_peft_model(
            model,
            use_gradient_checkpointing=checkpointing,
            random_state=0,
            **lora_settings,
            **select_targets(model),
        )
    return model, tokenizer


def load_trl_model():
    # In full fine-tuning, bf16 weights would lose updates at this learning rate to rounding.
    weight_dtype = dtype if job["method"] == "lora" or "evaluate" in settings else torch.float32
    load_options = {}
    if quantize:
        load_options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=quantize == "nf4",
            load_in_8bit=quantize == "int8",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    model = model_class.from_pretrained(job["model"], dtype=weight_dtype, **load_options)
    if job["method"] == "lora":
        targets = select_targets(model) or {"target_modules": "all-linear"}
        torch.manual_seed(0)  # Burnish's initial adapters, so that the loss curves are comparable.
        model = peft.get_peft_model(model, peft.LoraConfig(**targets, **lora_settings))
    return model, transformers.AutoTokenizer.from_pretrained(job["model"])


class MetricsCallback(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs and state.is_world_process_zero:
            entry = {"loss": float(logs["loss"]), "time": time.time(), "trainable": trainable_count}
            if torch.cuda.is_available():
                entry["memory_gb"] = torch.cuda.memory_reserved() / 1e9
            with (output_directory / "metrics.jsonl").open("a") as file:
                print(json.dumps(entry), file=file)


rows = [json.loads(line) for line in Path(job["examples"]).read_text().splitlines()]
if settings.get("waits_for_stdin"):
    sys.stdin.readline()
model, tokenizer = load_unsloth_model() if settings["tool"] == "unsloth" else load_trl_model()
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
trainable_count = sum(x.numel() for x in model.parameters() if x.requires_grad)
micro_batch_size = settings.get("micro_batch", job["batch"])
world_size = int(os.environ.get("WORLD_SIZE", 1))
arguments = dict(
    output_dir=str(output_directory),
    max_steps=job["steps"],
    per_device_train_batch_size=micro_batch_size,
    gradient_accumulation_steps=job["batch"] // micro_batch_size // world_size,
    per_device_eval_batch_size=settings.get("evaluate", 8),
    gradient_checkpointing=uses_checkpointing,
    learning_rate=job["lr"],
    lr_scheduler_type="constant",
    weight_decay=0.0,
    max_grad_norm=1.0,
    bf16=dtype == torch.bfloat16,
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    torch_compile=settings["tool"] == "trl" and settings.get("compile", False),
    **settings.get("config", {}),
)
trainer = create_trainer(job, model, tokenizer, rows, arguments, "evaluate" in settings)
trainer.add_callback(MetricsCallback())
if "evaluate" in settings:
    print("\n" + json.dumps({"loss": trainer.evaluate()["eval_loss"]}))
else:
    trainer.train()
    if settings.get("saves", True):
        trainer.save_model(str(output_directory / "model"))
