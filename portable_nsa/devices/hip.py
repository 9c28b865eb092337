"""What the HIP runtime says about AMD cards, through hip-python where that is installed."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    name: str
    arch: str
    units: int
    shared_memory: int


class Survey(NamedTuple):
    cards: tuple[Card, ...]  # in HIP's order, which is a ROCm torch's
    problem: str | None = None  # why there are none


@functools.cache
def survey() -> Survey:
    try:
        from hip import hip
    except Exception as error:
        return Survey((), f"hip-python cannot be imported: {error}")
    try:
        status, count = hip.hipGetDeviceCount()
        if int(status):
            return Survey((), f"HIP answered {status.name}")
        return Survey(tuple(_card(hip, index) for index in range(count)))
    except Exception as error:  # libamdhip64 loads at the first call, and may not match these optional bindings
        return Survey((), f"the HIP runtime is unusable: {error}")


def card(index: int, arch: str) -> Card | None:
    """HIP's facts about a ROCm torch's device. Bindings for another release of ROCm could misread them all."""
    cards = survey().cards
    return cards[index] if index < len(cards) and cards[index].arch == arch else None


def advice() -> str | None:
    """For a user whose AMD card this torch cannot drive."""
    if torch.version.hip or not (cards := survey().cards):
        return None
    name, arch, units, shared_memory = cards[0]
    return (
        f"An AMD card is present ({name}, {arch}, {units} compute units, {shared_memory >> 10} KiB of "
        f"LDS), but torch {torch.__version__} is not a ROCm build. Install one that is: see docs/hardware.md."
    )


def _card(hip: Any, index: int) -> Card:
    try:
        status, facts = hip.hipGetDeviceProperties(index)
    except TypeError:  # older releases take the structure to fill
        facts = hip.hipDeviceProp_t()
        (status,) = hip.hipGetDeviceProperties(facts, index)
    if int(status):
        raise RuntimeError(f"it answered {status.name} for device {index}")
    arch = _text(facts.gcnArchName).partition(":")[0]
    return Card(_text(facts.name), arch, facts.multiProcessorCount, facts.sharedMemPerBlock)


def _text(field: str | bytes) -> str:
    return field.decode(errors="replace") if isinstance(field, bytes) else field
