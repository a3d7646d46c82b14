"""The layers of the fast path. Each has a spec, which names its Hugging Face modules."""
