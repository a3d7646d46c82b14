"""Fitting a run onto devices: its memory, and how processes share its steps."""
