# Continued pretraining of distilgpt2 on Shakespeare.
model: distilbert/distilgpt2
method: full
data: data/shakespeare.txt
eval_data: 0.03
max_length: 256
batch: 8
steps: 20
lr: 1e-4
weight_decay: 1e-6
schedule: linear
min_lr: 0
out: runs/domain-small
