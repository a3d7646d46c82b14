# Full fine-tuning of a Llama that is too large for one GPU, with pipeline parallelism on all GPUs.
model: huggyllama/llama-13b
method: full
parallel: pipeline
data: data/tokenised  # Pre-tokenized: saved with save_to_disk, with the column input_ids.
batch: 4
steps: 2500
lr: 1e-4
shard_size: 500MB
out: runs/pipeline
