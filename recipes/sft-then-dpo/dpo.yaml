# Step 2 of 2: DPO on `chosen` and `rejected`. The reference is the model that sft.yaml trained.
model: runs/sft
data: data/instructions.json
objective: dpo
eval_data: 0.1
# On so few pairs, `lr: 2e-4` and `epochs: 2` separate them further: see docs/preferences.md.
out: runs/dpo
