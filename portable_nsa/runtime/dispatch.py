"""Chooses a kernel for each operation: that of the first provider against which there is no objection."""

import functools
import os
import warnings
from collections.abc import Mapping

from ..config import Config
from ..devices.target import Target, capturing
from ..errors import InputError, UnsupportedError
from ..inputs import arguments
from ..ops import OPERATIONS, Kernel, Problem
from ..tables import files, shape
from ..tables.table import Rule
from . import providers, selfcheck
from .providers import MIXES, Provider

Choice = str | Mapping[str, str]
SELF_CHECK_VARIABLE = "PORTABLE_NSA_SELF_CHECK"  # 0 turns it off


def normalise(kernels: Choice) -> tuple[str, ...]:
    """A `kernels` argument as one choice for each of OPERATIONS."""
    if isinstance(kernels, str):
        kernels = dict.fromkeys(OPERATIONS, kernels)
    if not isinstance(kernels, Mapping):
        raise InputError(f"kernels: expected a name, or a dict of them by operation, got {arguments.describe(kernels)}")
    for operation, name in kernels.items():
        arguments.one_of("kernels' operation", operation, OPERATIONS)
        if not isinstance(name, str) or (name not in MIXES and providers.find(name) is None):
            names = (*MIXES, *(provider.name for provider in providers.every()), f"{providers.MODULE_PREFIX}PATH")
            arguments.one_of("kernels", name, names)
    return tuple(kernels.get(operation, "auto") for operation in OPERATIONS)


@functools.lru_cache(maxsize=4096)
def choose(operation: str, choices: tuple[str, ...], problem: Problem) -> tuple[str, Kernel]:
    """The provider's name and its kernel."""
    choice, refusals = choices[OPERATIONS.index(operation)], []
    for provider in _candidates(operation, choice, problem):
        kernel = _offer(provider, operation, choice, problem)
        if isinstance(kernel, str):
            refusals.append(f"  {provider.name}: {kernel}")
        elif failure := _unproven(provider, operation, problem.target, problem.config):
            refusals.append(f"  {provider.name}: {failure}")
        else:
            return provider.name, kernel
    raise UnsupportedError(
        "\n".join([f"no kernel serves '{operation}' on {problem.target.arch} with kernels='{choice}':", *refusals])
    )


def explain(operation: str, choices: tuple[str, ...], problem: Problem) -> str:
    """Which provider serves the operation, and why each other one does not."""
    choice, chosen, lines = choices[OPERATIONS.index(operation)], None, []
    for provider in dict.fromkeys([*_candidates(operation, choice, problem), *providers.PROVIDERS]):
        kernel = _offer(provider, operation, choice, problem)
        reason = kernel if isinstance(kernel, str) else chosen and f"{chosen} comes first"
        if reason := reason or _unproven(provider, operation, problem.target, problem.config):
            lines.append(f"  not {provider.name}: {reason}")
        else:
            chosen = provider.name
    if chosen and (rule := _rule(operation, problem)) and chosen in rule.providers:
        launch = ", ".join(f"{name} {value}" for name, value in (rule.providers[chosen] or {}).items())
        lines.insert(0, f"  tuned by {rule.source}{launch and f': {launch}'}")
    return "\n".join([f"{operation}: {chosen or 'none'}", *lines])


def set_up(choices: tuple[str, ...], target: Target, config: Config) -> None:
    """Self-checks the providers down to a general one that passes, and the table's fastest, so that no step has to."""
    problem = Problem(target, config, width=config.topk)
    for operation, choice in zip(OPERATIONS, choices, strict=True):
        covered, fastest = False, files.table(target, False).leaders(operation)
        for provider in _candidates(operation, choice, problem):
            if covered and provider.name not in fastest:
                continue
            if isinstance(kernel := _kernel(provider, operation, choice, problem), str):
                continue
            # Top-k's whole problem is known already, and a library that would never serve can take minutes to build.
            if operation != "topk" or choice == provider.name or kernel.preferred(problem):
                covered |= not _unproven(provider, operation, target, config) and provider.general


def operations(choice: str, target: Target) -> tuple[str, ...]:
    """The operations that a provider has. "auto" and "native" answer for all of them."""
    normalise(choice)
    if (provider := providers.find(choice)) is None:
        return OPERATIONS
    kernels = providers.load(provider, target)
    if isinstance(kernels, str):
        raise UnsupportedError(f"{choice} is unusable: {kernels}")
    return tuple(kernels)


def exclusion(provider: Provider, choice: str, target: Target) -> str | None:
    """Why this choice never takes the provider on this device."""
    if choice != "auto":
        allowed = provider.native if choice == "native" else provider.name == choice
        return None if allowed else f"kernels='{choice}' rules it out"
    if provider not in providers.PROVIDERS or provider.opt_in:
        return "it serves only when named"
    if target.vendor == "cpu":
        return None if provider.name == "reference" else "a CPU uses the reference unless asked otherwise"
    return "a GPU uses it only when asked" if provider.name == "reference" else None


def _candidates(operation: str, choice: str, problem: Problem) -> list[Provider]:
    """Those that the card's table has measured change places among themselves. The others keep theirs."""
    if choice not in MIXES and (named := providers.find(choice)):
        return [named]
    usual, rule = providers.ranked(problem.target), _rule(operation, problem)
    measured = [each for name in (rule.providers if rule else ()) for each in usual if each.name == name]
    fastest_first = iter(measured)
    return [next(fastest_first) if provider in measured else provider for provider in usual]


def _rule(operation: str, problem: Problem) -> Rule | None:
    return files.table(problem.target, problem.batch_invariant).rule(shape.of_problem(operation, problem))


def _offer(provider: Provider, operation: str, choice: str, problem: Problem) -> Kernel | str:
    """The provider's kernel for this problem, or the objections to it."""
    kernel = _kernel(provider, operation, choice, problem)
    if isinstance(kernel, str):
        return kernel
    if refusals := kernel.refusals(operation, problem):
        return "; ".join(refusals)
    return kernel if choice == provider.name or kernel.preferred(problem) else "for this call it serves only when named"


def _kernel(provider: Provider, operation: str, choice: str, problem: Problem) -> Kernel | str:
    """The provider's kernel, or why it has none to offer whatever the call."""
    if excluded := exclusion(provider, choice, problem.target):
        return excluded
    kernels = providers.load(provider, problem.target, problem.batch_invariant)
    if isinstance(kernels, str):
        if choice in MIXES and provider.native and problem.target.kind in provider.serves:
            _warn_once(f"{provider.name} steps aside for slower kernels: {kernels}")
        return kernels
    if operation not in kernels:
        return f"has no '{operation}' kernel"
    if choice in MIXES and kernels[operation].rounds_queries:
        return "it computes in fp8, so it serves only when named"
    return kernels[operation]


def _unproven(provider: Provider, operation: str, target: Target, config: Config | None) -> str | None:
    """Why one of the project's providers may not serve where it has never been run."""
    trusted = target.kind in provider.ran_on or provider is providers.REFERENCE or provider not in providers.PROVIDERS
    if trusted or target.vendor == "cpu" or os.environ.get(SELF_CHECK_VARIABLE) == "0":
        return None
    return _self_check(provider, operation, target, selfcheck.model(operation, config))


@functools.cache
def _self_check(provider: Provider, operation: str, target: Target, config: Config) -> str | None:
    kernels, device = providers.load(provider, target), arguments.resolve_device(None)
    assert not isinstance(kernels, str)
    if capturing(device):
        raise UnsupportedError(
            f"{provider.name} has yet to pass its self-check of '{operation}' on {target.arch}, which a graph cannot "
            "hold. Make a SparseAttention with the same kernels, or this call, before the capture"
        )
    failure = selfcheck.failure(operation, kernels[operation], target, config, device)
    if failure in (None, selfcheck.NOTHING_COMPARED):
        return failure
    _warn_once(
        f"{provider.name} steps aside from '{operation}' on {target.arch}, having failed its self-check: "
        f"{failure}. `portable-nsa conformance --kernels {provider.name}` shows more"
    )
    return f"failed its self-check: {failure}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"portable_nsa: {message}", RuntimeWarning, stacklevel=1)
