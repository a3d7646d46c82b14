"""Loading and adapting a model, the fast path and its parity check."""
