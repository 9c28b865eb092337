"""The "hopper" provider: a layer's four kernels in CUDA C++, for the models' own geometry.

Their launch settings are in tables/sm_90.json.
"""

import functools

from ....devices.target import Target
from ....ops import Kernel, Kernels, reads
from ....tables import files
from ....tables.shape import Shape
from ....tables.table import Launch, Launches, Table
from ..common import attend, store, topk, widened
from ..common.many_heads import ManyHeads
from ..jit import nvrtc
from ..jit.program import Source
from ..jit.tokens import TOKENS
from . import passes, score, wgmma

MANY_HEADS = ManyHeads(
    Source(__package__, "attend_many_heads", (TOKENS, attend.PARAMS), {"wgmma.cuh": wgmma.header()}),
    Source(__package__, "attend_many_fp8", (TOKENS, attend.PARAMS), {"wgmma.cuh": wgmma.header()}),
    Source(__package__, "unite", (TOKENS, attend.PARAMS)),
    Source(__package__, "widen", (TOKENS, widened.PARAMS)),
)


def load(target: Target) -> Kernels:
    return tuned(target, lambda shape: None)


def tuned(target: Target, launches: Launches) -> Kernels:
    nvrtc.version()  # raises where NVRTC is missing
    shipped = Table(files.shipped("sm_90"), target.units).launches("hopper")

    def launch(shape: Shape) -> Launch:
        found = launches(shape) or shipped(shape)
        assert found, "the package's table covers every shape"
        return found

    picking, attention = topk.Topk(target, launch, fused=True), attend.Attend(target, launch, MANY_HEADS)
    select = functools.partial(passes.select, target, launch, picking)
    scoring = functools.partial(score.run, target, launch), functools.partial(passes.objections, launch)
    return {
        "store": store.kernel(target),
        "score": Kernel(*scoring, packs=True, select=select),
        "topk": Kernel(picking.run, picking.objections, select=select),
        "attend": Kernel(reads("window")(lambda call: attention.run(call)), attention.objections),
    }


def candidates(target: Target, shape: Shape) -> list[Launch]:
    if shape.operation == "score":
        return [{"stages": stages} for stages in (2, 4)]
    if shape.operation == "topk":
        return topk.candidates(target, shape)
    return attend.candidates(target, shape) + [attend.MANY_HEADS] * (shape.heads > 16)
