"""Functions on tensors. No other package tests the type of a device."""
