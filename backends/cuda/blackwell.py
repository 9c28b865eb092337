"""The "blackwell" provider: those of the CUDA C++ kernels that need no wgmma.

No Blackwell card has timed them. sm_100 and sm_103 have Hopper's shared memory, and borrow its launch settings. sm_120
has 99 KiB, and gets smaller rings.
"""

from ...devices.target import Target
from ...ops import Kernel, Kernels, Problem
from ...tables import files, shape
from ...tables.shape import Shape
from ...tables.table import Launch, Launches, Table
from .common import attend, store, topk
from .common.attend import MOST_HEADS, FewHeads
from .jit import nvrtc

_HOPPERS_SHARED_MEMORY = 227 << 10


def load(target: Target) -> Kernels:
    return tuned(target, lambda shape: None)


def tuned(target: Target, launches: Launches) -> Kernels:
    nvrtc.version()  # raises where NVRTC is missing
    hoppers = Table(files.shipped("sm_90"), target.units).launches("hopper")

    def launch(shape: Shape) -> Launch:
        if found := launches(shape):
            return found
        roomy = target.shared_memory >= _HOPPERS_SHARED_MEMORY
        return (roomy and hoppers(shape._replace(heads=min(shape.heads, 16)))) or _small(target, shape)

    def worthwhile(problem: Problem) -> bool:
        facts = shape.of_problem("attend", problem)
        return facts is not None and (facts.heads <= MOST_HEADS or launches(facts) is not None)

    picking, attention = topk.Topk(target, launch), attend.Attend(target, launch)
    return {
        "store": store.kernel(target),
        "topk": Kernel(picking.run, picking.objections),
        "attend": Kernel(attention.run, attention.objections, worthwhile),
    }


def candidates(target: Target, shape: Shape) -> list[Launch]:
    return {"topk": topk.candidates, "attend": attend.candidates}[shape.operation](target, shape)


def _small(target: Target, shape: Shape) -> Launch:
    """For 99 KiB of shared memory. A small batch gives up a team, to make room for its cluster's sums."""
    if shape.operation == "topk":
        return topk.Settings(threads=256, stages=1, blocks=1, cluster=8)._asdict()
    octets, plain = 1 if shape.heads <= 8 else 2, shape.format == "plain"
    if 2 * shape.tokens * -(-shape.heads // (8 * octets)) > target.units:
        settings = FewHeads(octets, 2 if plain or octets == 2 else 3, 2, 1)
    elif octets == 1:
        settings = FewHeads(1, 1, 3, 1) if plain else FewHeads(1, 2, 2, 1)
    else:
        settings = FewHeads(2, 1, 2 if plain else 3, 1)
    return settings._asdict()
