"""Runs transformers' models that have a DSA indexer on the library's paged latent cache and kernels."""

from .model import enable

__all__ = ["enable"]
