"""CUDA C++ kernels that need no wgmma, and so serve Hopper and Blackwell alike."""
