"""Estimate a job's memory, and select the fastest plan that fits."""
