"""Vendor-neutral Triton kernels."""
