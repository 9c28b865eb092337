"""The shared Triton kernels with launch settings for NVIDIA GPUs.

Hopper's were timed on an H100. The others are chosen from the compiled code: they fit the shared memory, and on sm_100
they reach tcgen05 and spill nothing.
"""

import dataclasses
import functools
from collections.abc import Callable

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...devices.target import Target
from ...kernels import provider
from ...kernels.settings import Settings, Tiling, default_settings
from ...ops import Kernels

_TIMED = triton.__version__.startswith("3.6.")  # later releases take more registers, and spill under its bounds


@triton.jit
def _pdl_wait() -> None:
    """Programmatic dependent launch: the next kernel may start, and wait here in its turn."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def _widen_pairs(pairs: tl.tensor, ODD: tl.constexpr) -> tl.tensor:
    """The first or the second e4m3 code of each uint16, as fp16."""
    SORT: tl.constexpr = "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $1, 0, 0x3120; mov.b32 {even, odd}, t; "
    WIDEN: tl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, odd; }" if ODD else "cvt.rn.f16x2.e4m3x2 $0, even; }"
    return tl.inline_asm_elementwise(SORT + WIDEN, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)


def load(target: Target) -> Kernels:
    return provider.build(settings(target))


def settings(target: Target) -> Settings:
    capability, tuned = int(target.arch.removeprefix("sm_")), default_settings(target)
    if not target.has_fp8:
        return dataclasses.replace(tuned, attend=functools.partial(_attend_without_fp8, tuned.attend))
    tuned = dataclasses.replace(tuned, widen_pairs=_widen_pairs, pdl_wait=_pdl_wait if capability >= 90 else None)
    if capability == 90:
        attend = functools.partial(_attend_hopper, tuned.attend)
        return dataclasses.replace(tuned, score=_score_hopper, topk=_topk, attend=attend)
    if capability // 10 == 10:
        return dataclasses.replace(tuned, score=_score_blackwell, topk=_topk, attend=_attend_blackwell)
    return tuned


def _topk(alone: bool) -> Tiling:
    if alone and _TIMED:  # a program that takes all the registers cannot be given a neighbour
        return Tiling(keys=16384, warps=8, stages=1, occupancy=1, options={"maxnreg": 255})
    return Tiling(keys=4096, warps=8, stages=3, occupancy=2, options={"maxnreg": 128 if _TIMED else 255})


def _score_hopper(columns: int, key_bytes: int) -> Tiling:
    """Nothing overlaps a program's sums with its own products, so several programs share a multiprocessor."""
    if key_bytes > 128:
        return Tiling(keys=64, warps=4, stages=3, occupancy=2, heads=128)
    if columns == 128:  # memory is then the limit, and a deeper pipeline gains more
        return Tiling(keys=64, warps=4, stages=9, occupancy=2, heads=128)
    if columns > 128 or not _TIMED:
        return Tiling(keys=64, warps=4, stages=5, occupancy=2, heads=128)
    return Tiling(keys=64, warps=4, stages=5, occupancy=3, heads=128, options={"maxnreg": 168})


def _score_blackwell(columns: int, key_bytes: int) -> Tiling:
    if columns <= 64:
        return Tiling(keys=128, warps=4, stages=5, occupancy=2, heads=256)
    return Tiling(keys=64, warps=8, stages=5, occupancy=1, heads=256)


def _attend_without_fp8(default: Callable[..., Tiling], heads: int, latent_format: str) -> Tiling:
    """Decoding fp8 by hand takes the registers that more keys would need."""
    if latent_format == "plain":
        return default(heads, latent_format)
    return Tiling(keys=16, warps=4, stages=1, occupancy=2, heads=min(heads, 32), head_rows=heads >= 32)


def _attend_hopper(default: Callable[..., Tiling], heads: int, latent_format: str) -> Tiling:
    if heads >= 32 and not _TIMED:  # 64 heads would spill, and so would 32 on four warps
        return default(32, latent_format)._replace(warps=8)
    if latent_format == "plain" and heads == 16:
        return Tiling(keys=32, warps=4, stages=5, occupancy=2, heads=16, head_rows=True)
    if latent_format == "fp8" and heads >= 64:
        return default(heads, latent_format)._replace(stages=3)
    if latent_format == "plain" or heads >= 32:
        return default(heads, latent_format)
    if not _TIMED:
        return Tiling(keys=32, warps=4, stages=2, occupancy=2, heads=8)
    return Tiling(keys=32, warps=2, stages=1, occupancy=4, heads=8, reads_ahead=True)


def _attend_blackwell(heads: int, latent_format: str) -> Tiling:
    """tcgen05 takes 64 keys by 16 heads or more."""
    return Tiling(keys=64, warps=8, stages=1, occupancy=1, heads=16 if heads <= 16 else 32)
