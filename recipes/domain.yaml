# Continued pretraining of BioMedLM on plain text. With your accelerate configuration, set to fp16:
#     accelerate launch -m burnish train recipes/domain.yaml
model: stanford-crfm/BioMedLM
method: full
data: data/train.txt
eval_data: data/valid.txt
epochs: 3
batch: 8
precision: fp16
lr: 1e-5
weight_decay: 1e-6  # Never on biases or norms.
schedule: linear
min_lr: 0
out: runs/domain
