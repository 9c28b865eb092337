"""The "hopper" provider: a layer's four kernels in CUDA C++, for the models' own geometry in bf16."""

import functools

from portable_nsa.ops import Kernel, Kernels
from portable_nsa.target import Target

from . import attend, nvrtc, passes, score, store, topk


def load(target: Target) -> Kernels:
    nvrtc.version()  # raises where NVRTC is missing
    select = functools.partial(passes.select, target.units)
    return {
        "store": Kernel(store.run, store.objections),
        "score": Kernel(functools.partial(score.run, target.units), passes.objections, packs=True, select=select),
        "topk": Kernel(functools.partial(topk.run, target.units), topk.objections, select=select),
        "attend": Kernel(functools.partial(attend.run, target.units), attend.objections),
    }
