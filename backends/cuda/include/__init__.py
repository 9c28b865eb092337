"""Headers that the CUDA C++ kernels of every architecture share."""
