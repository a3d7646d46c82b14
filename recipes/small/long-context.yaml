# Extend Pythia-160M from 2,048 to 4,096 tokens, on a stream of abstracts.
model: EleutherAI/pythia-160m
context: 4096
method: full
data: {path: data/scitldr-train.jsonl, stream: true}
eval_data: {path: data/scitldr-dev.jsonl, split: "[:300]"}
text: "{{ source | join(' ') }}"
shuffle_buffer: 500
batch: 1
steps: 16
optimizer: lion8bit
lr: 2e-6
betas: [0.9, 0.95]
weight_decay: 0.1
out: runs/long-context-small
