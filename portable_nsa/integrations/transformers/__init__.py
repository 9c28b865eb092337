"""Runs transformers' DeepSeek-V3.2 and GLM-5 on the library's paged latent cache and kernels."""

from .model import enable

__all__ = ["enable"]
