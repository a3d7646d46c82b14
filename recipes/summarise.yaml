# LoRA on a quantized model. For T5, change model and remove train_after. To train on all tokens,
# remove train_after and set train_on: all. `burnish eval runs/summarise` only evaluates.
model: EleutherAI/pythia-6.9b-deduped
tokenizer: EleutherAI/gpt-neox-20b
quantize: int8  # Or nf4, for QLoRA.
lora: {rank: 8, alpha: 16, dropout: 0.05}
data: {path: CarperAI/openai_summarize_comparisons, split: train, stream: false}
eval_data: {path: CarperAI/openai_summarize_comparisons, split: "valid1[:2000]"}
prompt: "{{ prompt }}\n"
completion: chosen
train_after: "TL;DR:"
max_length: 560
overflow: trim
batch: 256
optimizer: paged_adamw
lr: 1e-5
warmup: 100
weight_decay: 0.05
eval_every: 100
save_every: 100
keep: all
push: pythia-6.9b-tldr  # In your own namespace.
out: runs/summarise
