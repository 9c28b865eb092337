"""Runs one case on the kernels under test."""

import zlib

import torch

from ..devices import target
from ..devices.target import current
from ..errors import UnsupportedError
from ..inputs import arguments
from ..ops import OPERATIONS
from ..reference.compare import Mismatch
from ..runtime import dispatch
from .case import SELECT, Case, NotRun, Size
from .geometry import Geometry
from .guards import HUGE_BYTE, NAN_BYTE, Guards
from .subject import Subject, is_objection


def execute(
    case: Case, device: torch.device | str, kernels: str, *, fenced: bool = True, geometry: Geometry | None = None
) -> None:
    """Returns if the case passes. UnsupportedError and NotRun say why it has no verdict; anything else is a failure.

    Under a sanitizer, turn `fenced` off: guard bytes would hide the end of a buffer from it. `geometry` applies to a
    case that refits.
    """
    device = arguments.resolve_device(device)
    with current(device):
        choices = _assign(case, device, kernels)
        if device.type == "cpu" and (case.graph or case.size is Size.LARGE):
            raise NotRun("needs a GPU")
        if case.graph and kernels == "reference":
            raise UnsupportedError("the reference reads lengths on the host, so it cannot be captured")
        if device.type == "cuda":
            torch.cuda.empty_cache()  # other processes may share the card
        seed = zlib.crc32(case.name.encode())
        generator = torch.Generator(device).manual_seed(seed)
        subject = Subject(device, choices, generator, case.graph, geometry if case.refits else None)
        # A NaN score is never picked, so stale scores must be attractive to be noticed.
        guards = Guards(device, HUGE_BYTE if set(case.operations) <= set(SELECT) else NAN_BYTE, fenced)
        try:
            with guards:
                case.check(subject)
        except UnsupportedError as error:
            if is_objection(error):
                raise
            # A kernel that takes a call and then gives up, as one that does not compile does, has failed.
            raise Mismatch(f"the provider had no objection, and then gave up: {error}") from error
        guards.check()


def _assign(case: Case, device: torch.device, kernels: str) -> dict[str, str]:
    """A provider for each operation. Those not under test go to the reference, so that a failure has one suspect."""
    try:
        offered = dispatch.operations(kernels, target.of(device))
    except UnsupportedError as unusable:
        raise NotRun(str(unusable)) from None
    tested = [operation for operation in case.operations if operation in offered]
    if not tested:
        raise UnsupportedError(f"{kernels} has no {' or '.join(map(repr, case.operations))} kernel")
    return dict.fromkeys(OPERATIONS, "native" if case.graph else "reference") | dict.fromkeys(tested, kernels)
