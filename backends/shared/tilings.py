"""The Triton kernels with a table's tilings, and the tilings that are worth trying."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ...devices.target import Target
from ...kernels import provider
from ...kernels.launch import padded
from ...kernels.settings import Settings, Tiling, default_settings
from ...ops import Kernel, Kernels
from ...tables import shape
from ...tables.shape import Shape
from ...tables.table import Launch, Launches

_SHAPES: dict[str, Callable[[Any], Shape]] = {
    "score": shape.of_score_call,
    "topk": shape.of_topk_call,
    "attend": shape.of_attend_call,
}


class Tilings(NamedTuple):
    """Of the provider in `module`. A launch has a Tiling's fields, and any other name is an option of the compiler."""

    module: str

    def tuned(self, target: Target, launches: Launches) -> Kernels:
        own = importlib.import_module(self.module)
        kernels, settings = dict(own.load(target)), getattr(own, "settings", default_settings)(target)
        for operation in _SHAPES:
            run = _following(launches, operation, kernels[operation], settings)
            kernels[operation] = dataclasses.replace(kernels[operation], run=run)
        return kernels

    def candidates(self, target: Target, shape: Shape) -> list[Launch]:
        """One that needs more shared memory than the card has fails as it is compiled, and drops out."""
        if self is PORTABLE and (target.vendor == "cuda" or target.arch in ("gfx950", "gfx942")):
            return []  # they would be the same kernels as the vendor's provider's
        amd = target.vendor == "rocm"
        tilings = {"score": _score, "topk": _topk, "attend": _attend}[shape.operation](shape, amd)
        options = {"matrix_instr_nonkdim": 16} if self is ROCM and shape.operation != "topk" else {}
        if self is ROCM and target.arch == "gfx950":
            tilings += _near_cdna4(shape)
        return [options | _launch(tiling) for tiling in tilings]


CUDA, ROCM = Tilings("portable_nsa.backends.cuda.tuned"), Tilings("portable_nsa.backends.rocm.tuned")
PORTABLE = Tilings(provider.__name__)


def _following(launches: Launches, operation: str, usual: Kernel, settings: Settings) -> Callable[[Any], Any]:
    @functools.lru_cache(maxsize=4096)
    def kernel(shape: Shape) -> Kernel:
        if (launch := launches(shape)) is None:
            return usual
        tiling, heads = _tiling(launch), padded(shape.heads, 8)

        def choose(*facts: Any) -> Tiling:
            # Attention also asks about more heads than the call has, to serve a prompt's tokens together.
            return tiling if operation != "attend" or facts[0] == heads else settings.attend(*facts)

        changes: dict[str, Any] = {operation: choose}
        return provider.build(dataclasses.replace(settings, **changes))[operation]

    return lambda call: kernel(_SHAPES[operation](call)).run(call)


def _launch(tiling: Tiling) -> dict[str, int]:
    fields = {name: int(value) for name, value in tiling._asdict().items() if name != "options"}
    return fields | dict(tiling.options)


def _tiling(launch: Launch) -> Tiling:
    fields: dict[str, Any] = {name: value for name, value in launch.items() if name in Tiling._fields}
    return Tiling(**fields, options={name: value for name, value in launch.items() if name not in fields})


def _score(shape: Shape, amd: bool) -> list[Tiling]:
    return [
        Tiling(keys=64, warps=4, stages=5, occupancy=2, heads=256),
        Tiling(keys=64, warps=4, stages=2 if amd else 5, occupancy=3, heads=128),
        Tiling(keys=128, warps=4, stages=2, occupancy=2, heads=128),
        Tiling(keys=128, warps=8, stages=5, occupancy=1, heads=256),
    ]


def _topk(shape: Shape, amd: bool) -> list[Tiling]:
    return [
        Tiling(keys=4096, warps=4, stages=1, occupancy=4),
        Tiling(keys=4096, warps=8, stages=3, occupancy=2),
        Tiling(keys=8192, warps=16, stages=1, occupancy=1),
    ]


def _attend(shape: Shape, amd: bool) -> list[Tiling]:
    heads = padded(shape.heads, 16 if amd else 8)  # CDNA's smallest product has 16 columns
    if heads >= 32:
        return [
            Tiling(keys=64, warps=8, stages=2, occupancy=1, heads=min(heads, 64), head_rows=True),
            Tiling(keys=32, warps=4, stages=2, occupancy=2, heads=32, head_rows=True),
            Tiling(keys=64, warps=8, stages=1, occupancy=1, heads=32),
        ]
    return [
        Tiling(keys=64, warps=4, stages=2, occupancy=2, heads=heads),
        Tiling(keys=32, warps=2, stages=2, occupancy=4, heads=heads),
        Tiling(keys=32, warps=4, stages=3, occupancy=2, heads=heads, head_rows=heads == 16),
    ]


def _near_cdna4(shape: Shape) -> list[Tiling]:
    """Around gfx950's own settings, which were chosen by counts that know nothing of latency."""
    wide = {"matrix_instr_nonkdim": 32}
    if shape.operation == "score":
        one_wave = functools.partial(Tiling, warps=1, options=wide, heads=64)
        return [
            one_wave(keys=32, stages=2, occupancy=8),
            one_wave(keys=64, stages=1, occupancy=8),
            one_wave(keys=64, stages=2, occupancy=16),
            one_wave(keys=128, stages=1, occupancy=4),
        ]
    if shape.operation != "attend":
        return []
    columns = functools.partial(Tiling, heads=min(padded(shape.heads, 16), 32), head_rows=True, as_columns=True)
    found = [
        columns(keys=32, warps=2, stages=2, occupancy=2),
        columns(keys=64, warps=4, stages=1, occupancy=2),
        columns(keys=64, warps=4, stages=3, occupancy=1),
    ]
    if shape.heads >= 64:
        found.append(columns(keys=64, warps=4, stages=1, occupancy=1, options=wide, heads=64))
    return found
