"""What a device is. Choosing kernels for it is `dispatch`'s job."""

import contextlib
import functools
from typing import NamedTuple

import torch

from . import hip

_ALREADY_CURRENT = contextlib.nullcontext()


class Target(NamedTuple):
    vendor: str  # "cpu", "cuda" or "rocm"
    arch: str  # exact: "cpu", "sm_90", "sm_120", "gfx950"
    units: int  # multiprocessors, or compute units
    shared_memory: int  # bytes that one block may use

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
    if torch.version.hip:
        arch = card.gcnArchName.partition(":")[0]
        if exact := hip.card(index, arch):
            return Target("rocm", arch, exact.units, exact.shared_memory)
        return Target("rocm", arch, card.multi_processor_count, shared)
    return Target("cuda", f"sm_{card.major}{card.minor}", card.multi_processor_count, shared)
