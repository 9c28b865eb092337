"""The "hopper" provider: a layer's four kernels in CUDA C++, for the models' own geometry in bf16."""

import functools

from ....ops import Kernel, Kernels
from ....target import Target
from ..jit import nvrtc
from . import attend, passes, score, store, topk


def load(target: Target) -> Kernels:
    nvrtc.version()  # raises where NVRTC is missing
    select = functools.partial(passes.select, target)
    return {
        "store": Kernel(functools.partial(store.run, target), store.objections),
        "score": Kernel(functools.partial(score.run, target), passes.objections, packs=True, select=select),
        "topk": Kernel(functools.partial(topk.run, target), topk.objections, select=select),
        "attend": Kernel(functools.partial(attend.run, target), attend.objections),
    }
