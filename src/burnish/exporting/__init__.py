"""Convert checkpoints to Hugging Face or GGUF files, verify them, and upload them."""
