# Extend Pythia-1.4B from 2,048 to 8,192 tokens. It runs until you stop it.
model: EleutherAI/pythia-1.4b-deduped
context: 8192
method: full
data: EleutherAI/the_pile_deduplicated
stream: true
shuffle_buffer: 10000
endless: true
batch: 64
optimizer: lion8bit
lr: 1e-5
betas: [0.9, 0.95]
weight_decay: 0.1
precision: fp16
compile: true
memory: 24GB
trackers: {wandb: {project: long-context}}
save_every: 60min
push: pythia-1.4b-8k  # In your own namespace.
save_precision: fp16
shard_size: 500MB
out: runs/long-context
