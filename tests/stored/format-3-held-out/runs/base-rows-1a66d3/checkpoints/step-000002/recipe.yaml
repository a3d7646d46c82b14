model: base
data:
- path: rows.jsonl
text:
prompt:
completion:
messages:
train_after:
function:
stream: false
merge: true
save_precision: auto
shard_size: 2GB
push:
public: false
eval_data: 0.34
revision:
tokenizer:
trust_remote_code: false
scratch: false
model_config: {}
add_tokens: []
context:
rope: auto
rope_base:
chat_template:
system:
train_on: answers
join: false
max_length: 1024
overflow: error
method: lora
lora:
  rank: 1
  alpha: 32.0
  dropout: 0.0
  targets: []
quantize: none
precision: fp32
compile:
batch: 2
batch_tokens:
steps: 4
epochs:
endless: false
shuffle: true
shuffle_buffer: 10000
seed: 3
optimizer: adamw
lr: 0.01
betas:
- 0.9
- 0.999
weight_decay: 0.0
clip: 1.0
schedule: cosine
warmup: 1
min_lr: 0.1
device: auto
devices:
parallel: auto
stages:
memory:
out: runs/base-rows-1a66d3
save_every:
- 2
keep: 2
resume:
eval_every:
trackers: []
wandb:
  project:
  entity:
  name:
