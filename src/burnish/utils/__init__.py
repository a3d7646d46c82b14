"""Errors, terminal output, files, signals and processes. Nothing here depends on models."""
