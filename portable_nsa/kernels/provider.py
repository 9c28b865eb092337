"""The portable provider: vendor-neutral Triton. Backends build theirs from the same kernels and their own settings."""

import functools

import triton

from ..devices.target import Target
from ..errors import UnsupportedError
from ..ops import Extensions, Kernel, Kernels
from . import accept, attend, commit, join, picks, plan, pool, score, store, topk
from .settings import Settings, Tiling, default_settings


def load(target: Target) -> Kernels:
    if target.vendor != "cpu":
        return build(default_settings(target))
    if not triton.knobs.runtime.interpret:
        raise UnsupportedError("Triton kernels run on a CPU only under TRITON_INTERPRET=1")
    from . import interpreter  # needs NumPy, which a GPU does not

    interpreter.install()
    # The interpreter's time goes by steps, whatever their size.
    wide = Tiling(keys=128, warps=4, stages=1, occupancy=2)
    return build(
        Settings(
            target.units,
            store_tokens=128,
            quantise_rows=1024,
            score=lambda *_: wide._replace(heads=128),
            attend=lambda heads, *_: wide._replace(heads=min(heads, 64), head_rows=heads >= 32),
        )
    )


def build(settings: Settings) -> Kernels:
    """Every operation, launched with `settings`."""
    planner, mask, rank = (functools.partial(run, settings) for run in (plan.plan, picks.mask, picks.rank))
    return {
        "plan": Kernel(planner, extensions=Extensions(planner, pool.pool, picks.expand, mask, rank, join.join)),
        "store": Kernel(functools.partial(store.store, settings)),
        "score": Kernel(
            functools.partial(score.score, settings), functools.partial(score.objections, settings), packs=True
        ),
        "topk": Kernel(functools.partial(topk.topk, settings)),
        "attend": Kernel(functools.partial(attend.attend, settings), attend.objections),
        "accept": Kernel(functools.partial(accept.accept, settings.accept)),
        "commit": Kernel(functools.partial(commit.commit, settings)),
    }
