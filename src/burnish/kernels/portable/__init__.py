"""Kernels in pure PyTorch for every device. They are the other kernels' test references."""
