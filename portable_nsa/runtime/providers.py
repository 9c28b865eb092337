"""Who offers kernels, in the order in which they are tried, and what each has been run on."""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Mapping
from typing import NamedTuple

from ..devices.target import Target
from ..errors import UnsupportedError
from ..inputs import arguments
from ..ops import OPERATIONS, Kernel, Kernels

# Other people's providers serve only where they are named: by their entry point, or as "module:package.provider".
ENTRY_POINTS = "portable_nsa.providers"
MODULE_PREFIX = "module:"
MIXES = ("auto", "native")
_HOPPER, _BLACKWELL, _CDNA = ("sm_90",), ("sm_100", "sm_103"), ("gfx950", "gfx942")


class Provider(NamedTuple):
    name: str
    module: str
    native: bool = False  # the project's own GPU kernels
    serves: tuple[str, ...] = ()  # exact architectures or whole vendors; none means any device
    ran_on: tuple[str, ...] = ()  # where it has passed conformance. On any other GPU it must pass a self-check
    general: bool = False  # whether it takes every usual call, so that those after it are seldom needed


_CUDA, _ROCM = "portable_nsa.backends.cuda", "portable_nsa.backends.rocm"
REFERENCE = Provider("reference", "portable_nsa.reference.provider")
PROVIDERS = [
    Provider("hopper", f"{_CUDA}.hopper.provider", native=True, serves=_HOPPER, ran_on=_HOPPER),
    Provider("cuda", f"{_CUDA}.tuned", native=True, serves=("cuda",), ran_on=_HOPPER, general=True),
    Provider("rocm", f"{_ROCM}.tuned", native=True, serves=_CDNA, general=True),
    Provider("portable", "portable_nsa.kernels.provider", native=True, ran_on=(*_HOPPER, "cpu"), general=True),
    Provider("flashmla", f"{_CUDA}.flashmla", serves=_HOPPER, ran_on=_HOPPER),
    Provider("deepgemm", f"{_CUDA}.deepgemm", serves=_HOPPER, ran_on=_HOPPER),
    Provider("flashinfer", f"{_CUDA}.flashinfer", serves=("cuda",), ran_on=_HOPPER),
    Provider("trtllm", f"{_CUDA}.trtllm:BF16", serves=_BLACKWELL),
    Provider("trtllm-fp8", f"{_CUDA}.trtllm:FP8", serves=_BLACKWELL),
    Provider("aiter", f"{_ROCM}.aiter:BF16", serves=_CDNA),
    Provider("aiter-fp8", f"{_ROCM}.aiter:FP8", serves=_CDNA),
    REFERENCE,
]


def every() -> list[Provider]:
    """The project's providers, then those that other packages have installed."""
    return [*PROVIDERS, *_installed()]


def find(name: str) -> Provider | None:
    if name.startswith(MODULE_PREFIX):
        return Provider(name, name.removeprefix(MODULE_PREFIX))
    # Entry points are slow to list, so the project's own names come first.
    own = next((provider for provider in PROVIDERS if provider.name == name), None)
    return own or next((provider for provider in _installed() if provider.name == name), None)


@functools.cache
def load(provider: Provider, target: Target) -> Kernels | str:
    """A provider's kernels, or why it is unusable on this device."""
    if provider.serves and target.arch not in provider.serves and target.vendor not in provider.serves:
        return f"serves {' and '.join(provider.serves)}, not {target.arch}"
    try:
        # Without a colon, a module that fails to import would be taken for a missing attribute.
        kernels: Kernels = pkgutil.resolve_name(provider.module + ":" * (":" not in provider.module)).load(target)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # vendor libraries fail to load in many ways, and each is reported
        return f"{type(error).__name__}: {error}"
    if isinstance(kernels, Mapping) and all(op in OPERATIONS and isinstance(kernels[op], Kernel) for op in kernels):
        return kernels
    return (
        f"load must return a dict of Kernel by operation ({', '.join(OPERATIONS)}), got {arguments.describe(kernels)}"
    )


def usable(target: Target) -> list[str]:
    """The providers that load on this device."""
    return [provider.name for provider in every() if not isinstance(load(provider, target), str)]


@functools.cache
def _installed() -> tuple[Provider, ...]:
    found, taken = [], {*MIXES, *(provider.name for provider in PROVIDERS)}
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        # One whose name is taken goes by its module, so that neither can pass for the other.
        name = MODULE_PREFIX + point.value if point.name in taken else point.name
        found.append(Provider(name, point.value))
        taken.add(name)
    return tuple(found)
