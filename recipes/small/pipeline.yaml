# Full fine-tuning of SmolLM2-135M, with pipeline parallelism on two processes.
model: HuggingFaceTB/SmolLM2-135M
method: full
devices: 2
parallel: pipeline
data: data/tokenised
eval_data: 0.005
batch: 4
steps: 20
lr: 1e-4
shard_size: 500MB
out: runs/pipeline-small
