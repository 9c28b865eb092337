"""The shared Triton kernels with launch settings for CDNA 3 and 4.

No card has timed them. They reach MFMA, fit the LDS, and on gfx950 spill nothing and are chosen by the emulator's
estimates, which docs/amd-estimates.md has.
"""

import dataclasses
import functools
from collections.abc import Callable

import triton

from ...devices.target import Target
from ...kernels import provider
from ...kernels.settings import Settings, Tiling
from ...ops import Kernels, Problem

# Four waves side by side take a step's 64 keys, and a rank's few heads fill a tile of 16 where they would not fill 32.
_MFMA_16 = {"matrix_instr_nonkdim": 16}
_MFMA_32 = {"matrix_instr_nonkdim": 32}
# The largest tiles take nearly all of a wave's registers, and other releases spill them.
_FITS_LARGEST = triton.__version__.startswith("3.7.")


def load(target: Target) -> Kernels:
    kernels = dict(provider.build(settings(target)))
    for operation, fields in {"store": ("latent", "index"), "score": ("index",), "attend": ("latent",)}.items():
        objections = functools.partial(_objections, kernels[operation].objections, fields)
        kernels[operation] = dataclasses.replace(kernels[operation], objections=objections)
    return kernels


def settings(target: Target) -> Settings:
    tuned = Settings(
        target.units,
        native_fp8=target.fp8,
        lane_columns=4,
        plan_warps=4,
        store_warps=1,
        quantise_warps=2,
        score=_score,
        topk=_topk,
        attend=_attend,
    )
    if target.arch != "gfx950":
        return tuned
    # Filling the last quarter of the card would cost a small batch a tenth more bytes, in the parts of its splits.
    return dataclasses.replace(
        tuned, lane_columns=2, split_fill=0.75, fp16_parts=True, score=_score_cdna4, attend=_attend_cdna4
    )


def _score(columns: int, key_bytes: int) -> Tiling:
    return Tiling(keys=64, warps=4, stages=2 if key_bytes <= 128 else 1, occupancy=2, options=_MFMA_16, heads=256)


def _score_cdna4(columns: int, key_bytes: int) -> Tiling:
    """A program is one wave, so a token's heads are summed without the LDS or a barrier."""
    if columns * key_bytes > 256 * 128:  # the queries would not fit a wave's registers
        return _score(columns, key_bytes)
    stages = 2 if key_bytes <= 128 and (columns <= 128 or _FITS_LARGEST) else 1
    occupancy = 8 if columns * key_bytes <= 32 * 128 else 4
    return Tiling(keys=64, warps=1, stages=stages, occupancy=occupancy, options=_MFMA_32, heads=64)


def _topk(alone: bool) -> Tiling:
    return Tiling(keys=4096, warps=8, stages=1, occupancy=2)


def _attend(heads: int, latent_format: str) -> Tiling:
    # A wave takes over half of a SIMD's 512 registers, so a compute unit holds one program.
    return Tiling(keys=64, warps=4, stages=1, occupancy=1, options=_MFMA_16, heads=16 if heads <= 16 else 32)


def _attend_cdna4(heads: int, latent_format: str) -> Tiling:
    """Its LDS transposes bytes, and has room for the next step's rows."""
    tiling = _attend(heads, latent_format)._replace(head_rows=True, as_columns=True)
    if heads < 128 or latent_format == "fp8" or not _FITS_LARGEST:  # 64 heads leave no registers for scales
        return tiling._replace(stages=2)
    if latent_format == "plain":  # or for the next rows, unless those are bytes
        return tiling._replace(heads=64, options=_MFMA_32)
    return tiling._replace(heads=64, stages=2)


def _objections(others: Callable[[Problem], list[str]], fields: tuple[str, ...], problem: Problem) -> list[str]:
    cache, target, found = problem.cache, problem.target, others(problem)
    assert cache is not None
    if cache.fp8 != target.fp8 and any(getattr(cache, f"{field}_format") not in (None, "plain") for field in fields):
        found.append(
            f"{target.arch} reads {target.fp8}, but the cache holds {cache.fp8}. Make the cache without fp8=, "
            "or ask for kernels='portable', which decodes either flavour by hand"
        )
    return found
