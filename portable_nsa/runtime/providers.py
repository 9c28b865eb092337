"""Who offers kernels, in which order they are tried, and what each has been run on."""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..devices.target import REHEARSAL, Target
from ..errors import UnsupportedError
from ..inputs import arguments
from ..ops import OPERATIONS, Kernel, Kernels
from ..tables import files
from ..tables.table import Table

# Other people's providers serve only where they are named: by their entry point, or as "module:package.provider".
ENTRY_POINTS = "portable_nsa.providers"
MODULE_PREFIX = "module:"
MIXES = ("auto", "native")
_HOPPER, _BLACKWELL, _CDNA = ("sm_90",), ("sm_100", "sm_103"), ("gfx950", "gfx942")
_DATACENTRE = (*_HOPPER, *_BLACKWELL, REHEARSAL)


class Provider(NamedTuple):
    name: str
    module: str
    native: bool = False  # the project's own GPU kernels
    serves: tuple[str, ...] = ()  # exact architectures or whole vendors; none means any device
    ran_on: tuple[str, ...] = ()  # where it has passed conformance. On any other GPU it must pass a self-check
    general: bool = False  # whether it takes every usual call, so that those after it are seldom needed
    opt_in: bool = False  # whether it serves only when named
    tunable: str = ""  # what has its `tuned(target, launches)` and `candidates(target, shape)`

    def runs_on(self, target: Target) -> bool:
        return not self.serves or target.kind in self.serves or target.vendor in self.serves


def _own(name: str, module: str, tunable: str = "", **traits: Any) -> Provider:
    return Provider(name, module, native=True, tunable=tunable or module, **traits)


_CUDA, _ROCM = "portable_nsa.backends.cuda", "portable_nsa.backends.rocm"
_TILINGS = "portable_nsa.backends.shared.tilings"
REFERENCE = Provider("reference", "portable_nsa.reference.provider")
PROVIDERS = [
    _own("hopper", f"{_CUDA}.hopper.provider", serves=_HOPPER, ran_on=_HOPPER),
    _own("blackwell", f"{_CUDA}.blackwell", serves=(*_BLACKWELL, "sm_120", REHEARSAL)),
    _own("cuda", f"{_CUDA}.tuned", f"{_TILINGS}:CUDA", serves=("cuda",), ran_on=_HOPPER, general=True),
    _own("rocm", f"{_ROCM}.tuned", f"{_TILINGS}:ROCM", serves=_CDNA, general=True),
    _own("portable", "portable_nsa.kernels.provider", f"{_TILINGS}:PORTABLE", ran_on=(*_HOPPER, "cpu"), general=True),
    Provider("flashmla", f"{_CUDA}.flashmla", serves=_DATACENTRE, ran_on=_HOPPER),
    Provider("deepgemm", f"{_CUDA}.deepgemm", serves=_DATACENTRE, ran_on=_HOPPER),
    Provider("flashinfer", f"{_CUDA}.flashinfer", serves=("cuda",), ran_on=_HOPPER),
    Provider("trtllm", f"{_CUDA}.trtllm:BF16", serves=_BLACKWELL),
    Provider("trtllm-fp8", f"{_CUDA}.trtllm:FP8", serves=_BLACKWELL, opt_in=True),
    Provider("aiter", f"{_ROCM}.aiter:BF16", serves=_CDNA),
    Provider("aiter-fp8", f"{_ROCM}.aiter:FP8", serves=_CDNA, opt_in=True),
    REFERENCE,
]


def every() -> list[Provider]:
    """The project's providers, then those that other packages have installed."""
    return [*PROVIDERS, *_installed()]


def ranked(target: Target) -> list[Provider]:
    """The order without a table. Where the project has not measured its kernels, the vendors' libraries come first."""
    if any(provider.native and target.kind in provider.ran_on for provider in PROVIDERS):
        return PROVIDERS
    return sorted(PROVIDERS, key=lambda provider: provider.native or provider is REFERENCE)


def find(name: str) -> Provider | None:
    if name.startswith(MODULE_PREFIX):
        return Provider(name, name.removeprefix(MODULE_PREFIX))
    # Entry points are slow to list, so the project's own names come first.
    own = next((provider for provider in PROVIDERS if provider.name == name), None)
    return own or next((provider for provider in _installed() if provider.name == name), None)


def load(provider: Provider, target: Target, batch_invariant: bool = False) -> Kernels | str:
    """A provider's kernels, with the launch settings of the card's table, or why it is unusable on this device."""
    if not provider.runs_on(target):
        served = " and ".join(name for name in provider.serves if name != REHEARSAL)
        return f"serves {served}, not {target.kind}"
    table = files.table(target, batch_invariant)
    return _load(provider, target, table if provider.tunable and table.has_launches(provider.name) else None)


def resolve(path: str) -> Any:
    """Without a colon, `resolve_name` would take a module that fails to import for a missing attribute."""
    return pkgutil.resolve_name(path if ":" in path else f"{path}:")


@functools.cache
def _load(provider: Provider, target: Target, table: Table | None) -> Kernels | str:
    kernels: Kernels
    try:
        if table:
            kernels = resolve(provider.tunable).tuned(target, table.launches(provider.name))
        else:
            kernels = resolve(provider.module).load(target)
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
