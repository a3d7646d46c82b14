model: base
data:
- path: a.jsonl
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
eval_data:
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
  rank: 2
  alpha: 32.0
  dropout: 0.0
  targets: []
quantize: none
precision: fp32
compile:
batch: 2
batch_tokens:
steps: 2
epochs:
endless: false
shuffle: true
shuffle_buffer: 10000
seed: 0
optimizer: adamw
lr: 0.02
betas:
- 0.9
- 0.999
weight_decay: 0.0
clip: 1.0
schedule: constant
warmup: 0
min_lr: 0.1
device: auto
devices:
parallel: auto
stages:
memory:
out: run
save_every: []
keep: 2
resume:
eval_every:
trackers: []
wandb:
  project:
  entity:
  name:
