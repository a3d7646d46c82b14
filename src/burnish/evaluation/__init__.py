"""Evaluate a model: its loss, and metrics of its generated answers."""
