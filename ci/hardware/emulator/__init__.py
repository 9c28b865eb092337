"""Executes the gfx942 and gfx950 assembly that Triton emits, on a CPU.

It models what instructions compute, not when: memory operations finish at once, and a workgroup's waves take turns from
barrier to barrier. So it finds a missing barrier, and misses a missing `s_waitcnt`. Matrix products and transcendentals
are not bit-exact. An instruction or a modifier that it does not know is an error, as is any access outside a tensor.
`count` also tallies what a launch executes.
"""

from .counts import Counts, count
from .faults import Hang, MemoryFault, UnknownInstruction
from .machine import launch

__all__ = ["Counts", "Hang", "MemoryFault", "UnknownInstruction", "count", "launch"]
