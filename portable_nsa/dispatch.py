"""Chooses a kernel for each operation: the first allowed provider of the device's architecture with no objection."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from . import arguments
from .errors import InputError, UnsupportedError
from .ops import OPERATIONS, Kernel, Kernels, Problem
from .target import Target

Choice = str | Mapping[str, str]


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
    names = ("auto", "native", *(provider.name for provider in PROVIDERS))
    for operation, name in kernels.items():
        arguments.one_of("kernels' operation", operation, OPERATIONS)
        arguments.one_of("kernels", name, names)
    return tuple(kernels.get(operation, "auto") for operation in OPERATIONS)


@functools.lru_cache(maxsize=4096)
def choose(operation: str, choices: tuple[str, ...], problem: Problem) -> tuple[str, Kernel]:
    """The provider's name and its kernel."""
    refusals, reserve = [], None
    for name, kernel, objections in _verdicts(operation, choices, problem):
        if kernel is None or objections:
            refusals.append(f"  {name}: {'; '.join(objections)}")
        elif kernel.preferred(problem):
            return name, kernel
        else:
            reserve = reserve or (name, kernel)
    if reserve:
        return reserve
    choice = choices[OPERATIONS.index(operation)]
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
        kernels: Kernels = importlib.import_module(provider.module).load(target)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # vendor libraries fail to load in many ways, and each is reported
        return f"{type(error).__name__}: {error}"
    return kernels


def usable(target: Target) -> list[str]:
    """The providers that load on this device."""
    return [provider.name for provider in PROVIDERS if not isinstance(load(provider, target), str)]


def operations(choice: str, target: Target) -> tuple[str, ...]:
    """The operations that a provider has. "auto" and "native" answer for all of them."""
    normalise(choice)
    for provider in PROVIDERS:
        if provider.name == choice:
            kernels = load(provider, target)
            if isinstance(kernels, str):
                raise UnsupportedError(f"{choice} is unusable: {kernels}")
            return tuple(kernels)
    return OPERATIONS


def _verdicts(operation: str, choices: tuple[str, ...], problem: Problem) -> Iterator[Verdict]:
    choice = choices[OPERATIONS.index(operation)]
    for provider in PROVIDERS:
        kernels = _exclusion(provider, choice, problem.target) or load(provider, problem.target)
        if isinstance(kernels, str):
            yield Verdict(provider.name, None, [kernels])
        elif operation not in kernels:
            yield Verdict(provider.name, None, [f"has no '{operation}' kernel"])
        else:
            yield Verdict(provider.name, kernels[operation], kernels[operation].objections(problem))


def _exclusion(provider: Provider, choice: str, target: Target) -> str | None:
    if choice != "auto":
        allowed = provider.native if choice == "native" else provider.name == choice
        return None if allowed else f"kernels='{choice}' rules it out"
    if target.vendor == "cpu":
        return None if provider.name == "reference" else "a CPU uses the reference unless asked otherwise"
    return "a GPU uses it only when asked" if provider.name == "reference" else None
