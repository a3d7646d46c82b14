"""GPU kernels. Each has a form in `burnish.kernels.portable`, which is its test reference.

The modules that import Triton are imported only after their kernel has been selected.
"""
