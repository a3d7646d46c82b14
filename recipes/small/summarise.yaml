# LoRA on a quantized Pythia-160M. Or: --model google/flan-t5-small --out runs/summarise-t5
model: EleutherAI/pythia-160m
quantize: int8
lora: {rank: 8, alpha: 16, dropout: 0.05}
data: data/scitldr-train.jsonl
eval_data: {path: data/scitldr-dev.jsonl, split: "[:64]"}
text: "{{ source | join(' ') }}\nTL;DR: {{ target[0] }}"
train_after: "TL;DR:"
max_length: 560
overflow: trim
batch: 8
steps: 16
optimizer: paged_adamw
lr: 5e-4
weight_decay: 0.05
out: runs/summarise-small
