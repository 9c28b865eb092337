"""What NVIDIA's libraries need of a machine: the nvcc with which they compile at first use, and the kind of card."""

import os
import shutil

from ...devices.target import Target
from ...errors import UnsupportedError


def require_nvcc(override: str) -> None:
    """Looks where the libraries do. `override` is the library's own environment variable."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    usual = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not shutil.which(nvcc := os.environ.get(override) or usual):
        raise UnsupportedError(f"it compiles its kernels with nvcc, but there is no {nvcc}; set CUDA_HOME")


def is_blackwell(target: Target) -> bool:
    """Whether it is of the data-centre family, with tcgen05. sm_120 is not."""
    return target.arch in ("sm_100", "sm_103")
