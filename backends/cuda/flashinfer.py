"""FlashInfer's top-k. Its sm_90 attention is not offered, as planning that reads lengths on the host."""

import functools
import os

from ...devices.target import Target
from ...errors import UnsupportedError
from ...ops import Kernel, Kernels, Problem
from ..shared import topk, vendor
from . import toolkit

_SHARED_BYTES = 144 << 10  # two lists of 16K candidates, the picks and the histograms
_LOWER_POSITION = 1  # its tie_break


def load(target: Target) -> Kernels:
    library = vendor.library("flashinfer")
    # Building it takes minutes, so this only asks whether it could be built.
    if not library.topk.gen_topk_module().is_aot:
        if os.environ.get("FLASHINFER_DISABLE_JIT"):
            raise UnsupportedError("its top-k is not prebuilt, and FLASHINFER_DISABLE_JIT forbids building it")
        toolkit.require_nvcc("FLASHINFER_NVCC")
    transform = library.top_k_ragged_transform
    select = functools.partial(transform, deterministic=True, tie_break=_LOWER_POSITION, dsa_graph_safe=True)
    return {"topk": Kernel(functools.partial(topk.topk, select), objections)}


def objections(problem: Problem) -> list[str]:
    enough = problem.target.shared_memory >= _SHARED_BYTES
    return topk.objections(problem) + vendor.unmet([(enough, f"needs {_SHARED_BYTES >> 10} KiB of shared memory")])
