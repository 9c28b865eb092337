"""What a device is. Choosing kernels for it is `dispatch`'s job."""

import contextlib
import functools
import os
from typing import NamedTuple

import torch

from . import hip

REHEARSAL_VARIABLE = "PORTABLE_NSA_REHEARSE"  # 1 makes a Hopper card stand in for one that was never measured
REHEARSAL = "rehearsal"
_ALREADY_CURRENT = contextlib.nullcontext()


class Target(NamedTuple):
    vendor: str  # "cpu", "cuda" or "rocm"
    arch: str  # exact: "cpu", "sm_90", "sm_120", "gfx950"
    units: int  # multiprocessors, or compute units
    shared_memory: int  # bytes that one block may use
    name: str = ""  # the product's
    rehearses: bool = False

    @property
    def kind(self) -> str:
        """What providers and tables list this card as. Kernels are compiled for `arch`."""
        return REHEARSAL if self.rehearses else self.arch

    @property
    def fp8(self) -> torch.dtype:
        """The fp8 flavour that the hardware reads. It follows the architecture, not the vendor."""
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn

    @property
    def has_fp8(self) -> bool:
        """Whether it converts and multiplies that flavour."""
        return self.arch in ("gfx942", "gfx950") or (self.vendor == "cuda" and int(self.arch.removeprefix("sm_")) >= 89)


CPU = Target("cpu", "cpu", units=2, shared_memory=64 << 10)


def of(device: torch.device) -> Target:
    return _gpu(device.index) if device.type == "cuda" else CPU


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` the one that kernels launch on."""
    if device.type != "cuda" or torch.cuda.current_device() == device.index:
        return _ALREADY_CURRENT
    return torch.cuda.device(device)


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def _gpu(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    shared = getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block
    name = getattr(card, "name", "")
    if torch.version.hip:
        arch = card.gcnArchName.partition(":")[0]
        if exact := hip.card(index, arch):
            return Target("rocm", arch, exact.units, exact.shared_memory, name)
        return Target("rocm", arch, card.multi_processor_count, shared, name)
    arch = f"sm_{card.major}{card.minor}"
    rehearses = arch == "sm_90" and os.environ.get(REHEARSAL_VARIABLE) == "1"
    return Target("cuda", arch, card.multi_processor_count, shared, name, rehearses)
