"""The "hopper" provider: a layer's four kernels in CUDA C++, for the models' own geometry in bf16."""

import functools

from ....devices.target import Target
from ....ops import Kernel, Kernels
from ..jit import nvrtc
from . import attend, passes, score, store, topk


def load(target: Target) -> Kernels:
    nvrtc.version()  # raises where NVRTC is missing
    select = functools.partial(passes.select, target)
    kernel = functools.partial(Kernel, latent_formats=("plain", "fp8"), index_formats=("fp8", "fp8_preshuffled"))
    return {
        "store": kernel(functools.partial(store.run, target), store.objections),
        "score": kernel(functools.partial(score.run, target), passes.objections, packs=True, select=select),
        "topk": kernel(functools.partial(topk.run, target), topk.objections, select=select),
        "attend": kernel(functools.partial(attend.run, target), attend.objections),
    }
