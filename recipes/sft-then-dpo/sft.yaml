# Step 1 of 2: LoRA on each row's `output`. dpo.yaml continues this adapter.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/instructions.json
eval_data: 0.1
out: runs/sft
