"""Kernels, launch settings and vendor adapters for NVIDIA GPUs."""
