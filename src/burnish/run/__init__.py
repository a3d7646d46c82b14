"""The run directory: its recipe, metrics, checkpoints and exported model."""
