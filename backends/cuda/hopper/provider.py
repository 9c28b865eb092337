"""The "hopper" provider: a layer's four kernels in CUDA C++, for the models' own geometry in bf16."""

import functools

from portable_nsa.ops import Kernel, Kernels
from portable_nsa.target import Target

from . import attend, nvrtc, score, store, topk


def load(target: Target) -> Kernels:
    nvrtc.version()  # raises where NVRTC is missing
    return {
        "store": Kernel(store.run, store.objections),
        "score": Kernel(functools.partial(score.run, target.units), score.objections, packs=True),
        "topk": Kernel(functools.partial(topk.run, target.units), topk.objections),
        "attend": Kernel(functools.partial(attend.run, target.units), attend.objections),
    }
