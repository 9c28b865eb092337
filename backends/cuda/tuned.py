"""The shared Triton kernels with launch settings for NVIDIA GPUs.

Hopper's were timed on an H100. The others are chosen from the compiled code: they fit the shared memory, and on sm_100
they reach tcgen05 and spill nothing.
"""

import torch
import triton

from ...devices.target import Target
from ...kernels import provider
from ...kernels.settings import Settings, Tiling
from ...ops import Kernels


def load(target: Target) -> Kernels:
    return provider.build(settings(target))


def settings(target: Target) -> Settings:
    capability = int(target.arch.removeprefix("sm_"))
    native = torch.float8_e4m3fn if capability >= 89 else None
    if capability == 90:
        return Settings(target.units, native, score=_score_hopper, topk=_topk, attend=_attend_hopper)
    if capability // 10 == 10:
        return Settings(target.units, native, score=_score_blackwell, topk=_topk, attend=_attend_blackwell)
    return Settings(target.units, native, attend=_attend_mma if native else _attend_without_fp8)


def _topk(crowded: bool) -> Tiling:
    return Tiling(keys=4096, warps=4, stages=1, occupancy=4) if crowded else Tiling(8192, 8, stages=1, occupancy=1)


def _score_hopper(columns: int, key_bytes: int) -> Tiling:
    return Tiling(keys=128 if columns <= 128 and key_bytes <= 128 else 64, warps=4, stages=2, occupancy=2)


def _score_blackwell(columns: int, key_bytes: int) -> Tiling:
    if columns <= 64:
        return Tiling(keys=128, warps=4, stages=2, occupancy=2)
    return Tiling(keys=128 if columns <= 128 else 64, warps=8, stages=2, occupancy=1)


def _attend_mma(heads: int, latent_format: str) -> tuple[int, Tiling]:
    """Where a program may have as little as 99 KiB of shared memory."""
    return min(heads, 16), Tiling(keys=32, warps=4, stages=1, occupancy=2)


def _attend_without_fp8(heads: int, latent_format: str) -> tuple[int, Tiling]:
    """Decoding fp8 by hand takes the registers that a second 16 keys would need."""
    return min(heads, 16), Tiling(keys=32 if latent_format == "plain" else 16, warps=4, stages=1, occupancy=2)


def _attend_hopper(heads: int, latent_format: str) -> tuple[int, Tiling]:
    if latent_format == "plain":
        return min(heads, 16), Tiling(keys=64, warps=4, stages=3, occupancy=1)
    # Triton 3.6 keeps 8 heads on mma.sync. Later releases take wgmma, with which 64 keys spill.
    return 8, Tiling(keys=64 if triton.__version__.startswith("3.6.") else 32, warps=4, stages=1, occupancy=2)


def _attend_blackwell(heads: int, latent_format: str) -> tuple[int, Tiling]:
    """tcgen05 takes 64 keys by 16 heads or more."""
    return 16 if heads <= 16 else 32, Tiling(keys=64, warps=8, stages=1, occupancy=1)
