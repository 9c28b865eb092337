"""The shared Triton kernels with launch settings for CDNA 3 and 4.

No card has timed them. They are chosen from the compiled code: tiles that fill 64-wide waves and reach MFMA, fit the
LDS, and spill nothing.
"""

import dataclasses
import functools
from collections.abc import Callable

from ...devices.target import Target
from ...kernels import provider
from ...kernels.settings import Settings, Tiling
from ...ops import Kernels, Problem

# Four waves side by side take a step's 64 keys, and a rank's few heads fill a tile of 16 where they would not fill 32.
_MFMA_16 = {"matrix_instr_nonkdim": 16}


def load(target: Target) -> Kernels:
    kernels = dict(provider.build(settings(target)))
    for operation, fields in {"store": ("latent", "index"), "score": ("index",), "attend": ("latent",)}.items():
        objections = functools.partial(_objections, kernels[operation].objections, fields)
        kernels[operation] = dataclasses.replace(kernels[operation], objections=objections)
    return kernels


def settings(target: Target) -> Settings:
    return Settings(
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


def _score(columns: int, key_bytes: int) -> Tiling:
    return Tiling(keys=64, warps=4, stages=2 if key_bytes <= 128 else 1, occupancy=2, options=_MFMA_16, heads=256)


def _topk(crowded: bool) -> Tiling:
    return Tiling(keys=4096, warps=8, stages=1, occupancy=2)


def _attend(heads: int, latent_format: str, crowded: bool) -> Tiling:
    # A wave takes over half of a SIMD's 512 registers, so a compute unit holds one program.
    return Tiling(keys=64, warps=4, stages=1, occupancy=1, options=_MFMA_16, heads=16 if heads <= 16 else 32)


def _objections(others: Callable[[Problem], list[str]], fields: tuple[str, ...], problem: Problem) -> list[str]:
    cache, target, found = problem.cache, problem.target, others(problem)
    assert cache is not None
    if cache.fp8 != target.fp8 and any(getattr(cache, f"{field}_format") not in (None, "plain") for field in fields):
        found.append(
            f"{target.arch} reads {target.fp8}, but the cache holds {cache.fp8}. Make the cache without fp8=, "
            "or ask for kernels='portable', which decodes either flavour by hand"
        )
    return found
