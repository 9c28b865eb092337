"""Hopper kernels in CUDA C++, compiled at first use through NVRTC."""
