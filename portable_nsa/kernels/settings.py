"""The one record of launch settings. The defaults fit every supported GPU, and a backend replaces what it has tuned."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch


class Tiling(NamedTuple):
    """How a kernel that streams keys, or their scores, is launched."""

    keys: int  # in one step: a power of two from 16 up, at most SCORE_TILE for scoring and 32768 for top-k
    warps: int
    stages: int  # of its loop's pipeline
    occupancy: int  # programs to launch for each unit of the device
    options: Mapping[str, Any] = MappingProxyType({})  # for the vendor's compiler, such as a bound on registers


class AcceptSettings(NamedTuple):
    chunk: int = 4096  # logits that one program reads
    chunk_warps: int = 4
    sample: int = 8192  # logits from which a row's cut-off is guessed; a row no longer is searched whole
    sample_warps: int = 8
    gather_lanes: int = 128
    gather_warps: int = 4
    tile: int = 2048  # listed logits that the exact search holds at once
    tile_warps: int = 8


def _score_tiling(columns: int, key_bytes: int) -> Tiling:
    return Tiling(keys=64, warps=4, stages=2 if key_bytes <= 128 else 1, occupancy=2)


def _topk_tiling(crowded: bool) -> Tiling:
    return Tiling(keys=4096, warps=8, stages=1, occupancy=2)


def _attend_tiling(heads: int, latent_format: str) -> tuple[int, Tiling]:
    return 16, Tiling(keys=32, warps=4, stages=1, occupancy=2)


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    units: int  # the device's multiprocessors, or compute units
    native_fp8: torch.dtype | None = None  # the flavour that it converts and multiplies; others are decoded by hand
    plan_tokens: int = 512  # in one step of the planner
    plan_warps: int = 8
    store_tokens: int = 2  # of one program
    store_warps: int = 2
    quantise_rows: int = 16  # query heads of one program
    quantise_warps: int = 4
    score: Callable[[int, int], Tiling] = _score_tiling  # by a group's padded heads, and the bytes of a key
    topk: Callable[[bool], Tiling] = _topk_tiling  # by whether rows outnumber units
    # From the padded heads and the latent format: the heads of one program, and its tiling.
    attend: Callable[[int, str], tuple[int, Tiling]] = _attend_tiling
    accept: AcceptSettings = AcceptSettings()  # noqa: RUF009
