"""Generate text with a saved model."""
