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
eval_data:
tokenizer:
trust_remote_code: false
chat_template:
system:
train_on: answers
join: false
max_length: 1024
overflow: error
method: lora
lora:
  rank: 16
  alpha: 32.0
  dropout: 0.0
precision: fp32
compile:
batch: 16
batch_tokens:
steps:
epochs: 1.0
shuffle: true
shuffle_buffer: 10000
seed: 0
optimizer: adamw
lr: 0.0002
betas:
- 0.9
- 0.999
weight_decay: 0.0
clip: 1.0
schedule: cosine
warmup: 1
min_lr: 0.1
out: run
eval_every:
merge: true
