"""Finds the nvcc with which DeepGEMM and FlashInfer compile their kernels at first use."""

import os
import shutil

from ...errors import UnsupportedError


def require_nvcc(override: str) -> None:
    """Looks where the libraries do. `override` is the library's own environment variable."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    usual = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not shutil.which(nvcc := os.environ.get(override) or usual):
        raise UnsupportedError(f"it compiles its kernels with nvcc, but there is no {nvcc}; set CUDA_HOME")
