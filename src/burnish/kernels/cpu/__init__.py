"""Kernels and heap management for CPUs."""
