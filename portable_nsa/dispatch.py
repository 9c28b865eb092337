"""Chooses a kernel for each operation: the first allowed provider of the device's architecture with no objection."""

import functools
import importlib.metadata
import os
import pkgutil
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from . import arguments, selfcheck
from .config import Config
from .errors import InputError, UnsupportedError
from .ops import OPERATIONS, Kernel, Kernels, Problem
from .target import Target

Choice = str | Mapping[str, str]

# Other people's providers serve only where they are named: by their entry point, or as "module:package.provider".
ENTRY_POINTS = "portable_nsa.providers"
MODULE_PREFIX = "module:"
_MIXES = ("auto", "native")
# Where the project has run its providers. On any other GPU each must pass a self-check, unless this variable is 0.
_PROVEN = ("cpu", "sm_90")
SELF_CHECK_VARIABLE = "PORTABLE_NSA_SELF_CHECK"
_BLACKWELL, _CDNA = ("sm_100", "sm_103"), ("gfx950", "gfx942")


class Provider(NamedTuple):
    name: str
    module: str
    native: bool  # the project's own GPU kernels
    serves: tuple[str, ...] = ()  # exact architectures or whole vendors; none means any device


# Fastest first.
PROVIDERS = [
    Provider("flashmla", "portable_nsa.backends.cuda.flashmla", native=False, serves=("sm_90",)),
    Provider("deepgemm", "portable_nsa.backends.cuda.deepgemm", native=False, serves=("sm_90",)),
    Provider("hopper", "portable_nsa.backends.cuda.hopper.provider", native=True, serves=("sm_90",)),
    Provider("cuda", "portable_nsa.backends.cuda.tuned", native=True, serves=("cuda",)),
    Provider("flashinfer", "portable_nsa.backends.cuda.flashinfer", native=False, serves=("cuda",)),
    Provider("trtllm", "portable_nsa.backends.cuda.trtllm:BF16", native=False, serves=_BLACKWELL),
    Provider("trtllm-fp8", "portable_nsa.backends.cuda.trtllm:FP8", native=False, serves=_BLACKWELL),
    Provider("rocm", "portable_nsa.backends.rocm.tuned", native=True, serves=_CDNA),
    Provider("aiter", "portable_nsa.backends.rocm.aiter:BF16", native=False, serves=_CDNA),
    Provider("aiter-fp8", "portable_nsa.backends.rocm.aiter:FP8", native=False, serves=_CDNA),
    Provider("portable", "portable_nsa.kernels.provider", native=True),
    Provider("reference", "portable_nsa.reference.provider", native=False),
]


class Verdict(NamedTuple):
    provider: str
    kernel: Kernel | None
    objections: list[str]


def normalise(kernels: Choice) -> tuple[str, ...]:
    """A `kernels` argument as one choice for each of OPERATIONS."""
    if isinstance(kernels, str):
        kernels = dict.fromkeys(OPERATIONS, kernels)
    if not isinstance(kernels, Mapping):
        raise InputError(f"kernels: expected a name, or a dict of them by operation, got {arguments.describe(kernels)}")
    for operation, name in kernels.items():
        arguments.one_of("kernels' operation", operation, OPERATIONS)
        if not isinstance(name, str) or (name not in _MIXES and find(name) is None):
            names = (*_MIXES, *(provider.name for provider in providers()), f"{MODULE_PREFIX}PATH")
            arguments.one_of("kernels", name, names)
    return tuple(kernels.get(operation, "auto") for operation in OPERATIONS)


def providers() -> list[Provider]:
    """The project's providers, then those that other packages have installed."""
    return [*PROVIDERS, *_installed()]


def find(name: str) -> Provider | None:
    for provider in PROVIDERS:
        if provider.name == name:
            return provider
    if name.startswith(MODULE_PREFIX):
        return Provider(name, name.removeprefix(MODULE_PREFIX), native=False)
    return next((provider for provider in _installed() if provider.name == name), None)


def set_up(choices: tuple[str, ...], target: Target, config: Config) -> None:
    """Runs, on the current device, every self-check that `choose` could need, so that no step has to."""
    if target.arch not in _PROVEN:
        for operation in OPERATIONS:
            list(_candidates(operation, choices, target, config))


@functools.lru_cache(maxsize=4096)
def choose(operation: str, choices: tuple[str, ...], problem: Problem) -> tuple[str, Kernel]:
    """The provider's name and its kernel."""
    refusals, reserve, choice = [], None, choices[OPERATIONS.index(operation)]
    for name, kernel, objections in _verdicts(operation, choices, problem):
        if kernel is None or objections:
            if choice in (name, *_MIXES):  # where one provider was asked for, the others would bury its reasons
                refusals.append(f"  {name}: {'; '.join(objections)}")
        elif kernel.preferred(problem):
            return name, kernel
        else:
            reserve = reserve or (name, kernel)
    if reserve:
        return reserve
    raise UnsupportedError(
        "\n".join([f"no kernel serves '{operation}' on {problem.target.arch} with kernels='{choice}':", *refusals])
    )


def explain(operation: str, choices: tuple[str, ...], problem: Problem) -> str:
    """Which provider serves the operation, and why each other one does not."""
    try:
        chosen = choose(operation, choices, problem)[0]
    except UnsupportedError:
        chosen = "none"
    lines = [f"{operation}: {chosen}"]
    for name, _, objections in _verdicts(operation, choices, problem):
        if name != chosen:
            lines.append(f"  not {name}: {'; '.join(objections) or f'{chosen} is preferred'}")
    return "\n".join(lines)


@functools.cache
def load(provider: Provider, target: Target) -> Kernels | str:
    """A provider's kernels, or why it is unusable on this device."""
    if provider.serves and target.arch not in provider.serves and target.vendor not in provider.serves:
        return f"serves {' and '.join(provider.serves)}, not {target.arch}"
    try:
        kernels: Kernels = pkgutil.resolve_name(_with_colon(provider.module)).load(target)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # vendor libraries fail to load in many ways, and each is reported
        return f"{type(error).__name__}: {error}"
    return _malformation(kernels) or kernels


def usable(target: Target) -> list[str]:
    """The providers that load on this device."""
    return [provider.name for provider in providers() if not isinstance(load(provider, target), str)]


def advice() -> str | None:
    """What `info` tells a user whose machine has a GPU that their torch cannot use."""
    from .backends.rocm import hip

    return hip.advice()


def operations(choice: str, target: Target) -> tuple[str, ...]:
    """The operations that a provider has. "auto" and "native" answer for all of them."""
    normalise(choice)
    if (provider := find(choice)) is None:
        return OPERATIONS
    kernels = load(provider, target)
    if isinstance(kernels, str):
        raise UnsupportedError(f"{choice} is unusable: {kernels}")
    return tuple(kernels)


@functools.cache
def _installed() -> tuple[Provider, ...]:
    found, taken = [], {*_MIXES, *(provider.name for provider in PROVIDERS)}
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        # One whose name is taken goes by its module, so that neither can pass for the other.
        name = MODULE_PREFIX + point.value if point.name in taken else point.name
        found.append(Provider(name, point.value, native=False))
        taken.add(name)
    return tuple(found)


def _with_colon(path: str) -> str:
    """Without one, `resolve_name` would take a module that fails to import for a missing attribute."""
    return path if ":" in path else f"{path}:"


def _malformation(kernels: object) -> str | None:
    if isinstance(kernels, Mapping) and all(op in OPERATIONS and isinstance(kernels[op], Kernel) for op in kernels):
        return None
    return (
        f"load must return a dict of Kernel by operation ({', '.join(OPERATIONS)}), got {arguments.describe(kernels)}"
    )


def _verdicts(operation: str, choices: tuple[str, ...], problem: Problem) -> Iterator[Verdict]:
    for name, kernel in _candidates(operation, choices, problem.target, problem.config):
        if isinstance(kernel, str):
            yield Verdict(name, None, [kernel])
        else:
            yield Verdict(name, kernel, kernel.objections(problem))


def _candidates(
    operation: str, choices: tuple[str, ...], target: Target, config: Config | None
) -> Iterator[tuple[str, Kernel | str]]:
    """Each provider's kernel, or why it has none to offer whatever the call."""
    choice = choices[OPERATIONS.index(operation)]
    named, covered = None if choice in _MIXES else find(choice), None
    for provider in PROVIDERS if named is None or named in PROVIDERS else [named]:
        kernels = _exclusion(provider, choice, target) or covered or load(provider, target)
        if isinstance(kernels, str):
            if choice in _MIXES and provider.native and target.arch in provider.serves and not covered:
                _warn_of_loss(provider.name, kernels)
            yield provider.name, kernels
        elif operation not in kernels:
            yield provider.name, f"has no '{operation}' kernel"
        elif target.arch in _PROVEN or provider not in PROVIDERS or provider.name == "reference":
            yield provider.name, kernels[operation]
        elif failure := _self_check(provider, operation, target, selfcheck.model(operation, config)):
            yield provider.name, failure
        else:
            # The providers after it are spared their checks, so none of them may serve.
            covered = f"it stands in only if {provider.name} fails its self-check"
            yield provider.name, kernels[operation]


@functools.cache
def _warn_of_loss(name: str, reason: str) -> None:
    warnings.warn(f"portable_nsa: {name} steps aside for slower kernels: {reason}", RuntimeWarning, stacklevel=1)


@functools.cache
def _self_check(provider: Provider, operation: str, target: Target, config: Config) -> str | None:
    """Why the provider steps aside from this operation, if it does."""
    kernels, device = load(provider, target), arguments.resolve_device(None)
    assert not isinstance(kernels, str)
    if os.environ.get(SELF_CHECK_VARIABLE) == "0":
        return None
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            f"{provider.name} has yet to pass its self-check of '{operation}' on {target.arch}, which a graph cannot "
            "hold. Make a SparseAttention with the same kernels, or this call, before the capture"
        )
    if (failure := selfcheck.failure(operation, kernels[operation], target, config, device)) is None:
        return None
    warnings.warn(
        f"portable_nsa: {provider.name} steps aside from '{operation}' on {target.arch}, having failed its self-check: "
        f"{failure}. `portable-nsa conformance --kernels {provider.name}` shows more",
        RuntimeWarning,
        stacklevel=1,
    )
    return f"failed its self-check: {failure}"


def _exclusion(provider: Provider, choice: str, target: Target) -> str | None:
    if choice != "auto":
        allowed = provider.native if choice == "native" else provider.name == choice
        return None if allowed else f"kernels='{choice}' rules it out"
    if provider not in PROVIDERS:
        return "it serves only when named"
    if target.vendor == "cpu":
        return None if provider.name == "reference" else "a CPU uses the reference unless asked otherwise"
    if provider.name == "reference":
        return "a GPU uses it only when asked"
    return None if provider.native or target.arch in _PROVEN else f"on {target.arch} it serves only when named"
