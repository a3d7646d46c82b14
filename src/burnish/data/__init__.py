"""The data pipeline: source -> rows -> token sequences -> batches -> micro-batches."""
