"""Compiles and launches CUDA C++ kernels at first use, for any architecture."""
