"""The shared Triton kernels with launch settings for NVIDIA GPUs."""

import torch

from ...kernels import provider
from ...kernels.settings import Settings
from ...ops import Kernels
from ...target import Target


def load(target: Target) -> Kernels:
    return provider.build(settings(target))


def settings(target: Target) -> Settings:
    has_fp8 = int(target.arch.removeprefix("sm_")) >= 89
    return Settings(target.units, native_fp8=torch.float8_e4m3fn if has_fp8 else None)
