"""The one record of launch settings. The defaults fit every supported GPU, and a backend replaces what it has tuned."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from ..devices.target import Target


class Tiling(NamedTuple):
    """How a kernel that streams keys, or their scores, is launched."""

    keys: int  # in one step: a power of two from 16 up, at most SCORE_TILE for scoring and 32768 for top-k
    warps: int
    stages: int  # of its loop's pipeline
    occupancy: int  # programs to launch for each unit of the device
    options: Mapping[str, Any] = MappingProxyType({})  # for the vendor's compiler, such as a bound on registers
    heads: int = 16  # attention: of one program. Scoring: the most, of all a group's tokens, in one matrix product
    head_rows: bool = False  # attention: whether heads are the products' rows, and keys their columns
    # Attention, with `head_rows`: whether a step's rows are read as the columns of one matrix, which both products
    # then take as it is. It suits a shared memory that can transpose bytes.
    as_columns: bool = False
    # Attention: whether a step asks for the next step's rows itself, where Triton's pipeline would not.
    reads_ahead: bool = False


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
    # Reading the table takes two of the stages, so five keep two steps' keys in flight.
    return Tiling(keys=64, warps=4, stages=5 if key_bytes <= 128 else 1, occupancy=2, heads=128)


def _topk_tiling(alone: bool) -> Tiling:
    return Tiling(keys=4096, warps=8, stages=1, occupancy=2)


def attend_tiling(shared_memory: int, heads: int, latent_format: str) -> Tiling:
    """By the bytes that a program may use: many heads need their queries and a step's widened rows there."""
    if heads >= 64 and shared_memory >= 224 << 10:
        return Tiling(keys=64, warps=8, stages=2, occupancy=1, heads=64, head_rows=True)
    if heads >= 32 and shared_memory >= 96 << 10:
        return Tiling(
            keys=32, warps=4, stages=2 if shared_memory >= 160 << 10 else 1, occupancy=2, heads=32, head_rows=True
        )
    if latent_format == "plain" and shared_memory >= 224 << 10:
        return Tiling(keys=64, warps=4, stages=3, occupancy=1, heads=min(heads, 16))
    return Tiling(keys=32, warps=4 if latent_format == "plain" else 2, stages=1, occupancy=4, heads=8)


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    units: int  # the device's multiprocessors, or compute units
    native_fp8: torch.dtype | None = None  # the flavour that it converts and multiplies; others are decoded by hand
    lane_columns: int = 2  # neighbouring columns of a matrix product's result that one lane holds
    # For programmatic dependent launch (PDL): a device function that waits for the stream's previous kernel.
    pdl_wait: Any = None
    widen_pairs: Any = None  # a device function from uint16 to its first or second fp8 code, as fp16
    split_fill: float = 1.0  # attention splits no further once it has programs for this share of the device
    fp16_parts: bool = False  # whether a split attention over raw fp8 rows halves the bytes of its parts
    plan_tokens: int = 512  # in one step of the planner
    plan_warps: int = 8
    store_tokens: int = 2  # of one program
    store_warps: int = 2
    quantise_rows: int = 16  # query heads of one program
    quantise_warps: int = 4
    score: Callable[[int, int], Tiling] = _score_tiling  # by a group's padded heads, and the bytes of a key
    topk: Callable[[bool], Tiling] = _topk_tiling  # by whether each row can have a unit to itself
    # By the padded heads and the latent format.
    attend: Callable[[int, str], Tiling] = functools.partial(attend_tiling, 0)  # noqa: RUF009
    accept: AcceptSettings = AcceptSettings()  # noqa: RUF009

    @property
    def pdl(self) -> dict[str, Any]:
        """The arguments of a kernel that opens with `PDL_WAIT`."""
        return {"PDL_WAIT": self.pdl_wait} | ({"launch_pdl": True} if self.pdl_wait else {})


def default_settings(target: Target) -> Settings:
    attend = functools.partial(attend_tiling, target.shared_memory)
    return Settings(target.units, target.fp8 if target.has_fp8 else None, attend=attend)
