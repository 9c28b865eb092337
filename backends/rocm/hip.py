"""What the HIP runtime says about AMD cards, through hip-python where that is installed."""

import functools
from typing import Any, NamedTuple

from ...target import Target


class Survey(NamedTuple):
    cards: tuple[tuple[str, Target], ...]  # each one's name and facts, in HIP's order, which is a ROCm torch's
    problem: str | None = None  # why there are none


@functools.cache
def survey() -> Survey:
    try:
        from hip import hip
    except ImportError:
        return Survey((), "hip-python is not installed")
    try:
        status, count = hip.hipGetDeviceCount()
        if int(status):
            return Survey((), f"HIP answered {status.name}")
        return Survey(tuple(_card(hip, index) for index in range(count)))
    except RuntimeError as error:  # the bindings load libamdhip64 at their first call
        return Survey((), f"the HIP runtime is unusable: {error}")


def _card(hip: Any, index: int) -> tuple[str, Target]:
    try:
        status, facts = hip.hipGetDeviceProperties(index)
    except TypeError:  # older releases take the structure to fill
        facts = hip.hipDeviceProp_t()
        (status,) = hip.hipGetDeviceProperties(facts, index)
    if int(status):
        raise RuntimeError(f"it answered {status.name} for device {index}")
    arch = _text(facts.gcnArchName).partition(":")[0]
    return _text(facts.name), Target("rocm", arch, facts.multiProcessorCount, facts.sharedMemPerBlock)


def _text(field: bytes) -> str:
    return bytes(field).partition(b"\0")[0].decode(errors="replace")
