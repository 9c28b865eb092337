"""Finds a card's table: the file that `portable-nsa tune` stored, and then the one that the package ships."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..devices.folder import cache_folder
from ..devices.target import Target
from .table import Rule, Table

FORMAT, VERSION = "portable-nsa-tuning", 1
TUNING_VARIABLE = "PORTABLE_NSA_TUNING"  # 0 ignores the stored files
# Whatever brings or compiles a kernel, under each name by which it is distributed.
_DISTRIBUTIONS = (
    *("portable-nsa", "triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"),
    *("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "flash-mla", "sgl-flash-mla", "deep-gemm", "sgl-deep-gemm"),
    *("flashinfer-python", "aiter", "amd-aiter"),
)


class Stored(NamedTuple):
    """A card's tuning file under the installed libraries."""

    rules: tuple[Rule, ...] = ()
    path: Path | None = None  # None if there is none
    trouble: str | None = None  # why it is set aside


@functools.cache
def table(target: Target, batch_invariant: bool, /) -> Table:
    return Table((*_followed(target), *shipped(target.kind)), target.units, batch_invariant)


@functools.cache
def shipped(arch: str) -> tuple[Rule, ...]:
    file = resources.files(__package__) / f"{arch}.json"
    return _rules(json.loads(file.read_text()), f"the package's {file.name}") if file.is_file() else ()


def is_ignored() -> bool:
    return os.environ.get(TUNING_VARIABLE) == "0"


def stored(target: Target) -> Stored:
    try:
        others = sorted((cache_folder() / "tuning").glob(f"{_card_name(target)}.*.json"))
    except OSError:  # a folder that may not be listed holds nothing for this user
        return Stored()
    if not others:
        return Stored()
    file = path(target) if path(target) in others else others[0]
    try:
        content = json.loads(file.read_bytes())
        if trouble := _trouble(content, target):
            return Stored((), file, trouble)
        return Stored(_rules(content, str(file)), file)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return Stored((), file, f"it is damaged ({type(error).__name__}: {error})")


def path(target: Target) -> Path:
    """Each set of versions has its own, so that several environments can share a machine."""
    return cache_folder() / "tuning" / f"{_card_name(target)}.{_digest(versions())[:8]}.json"


def encode(target: Target, rules: Sequence[Rule]) -> bytes:
    """A file's bytes, with a line for each rule."""
    entries = [{"when": rule.when, "providers": rule.providers} for rule in rules]
    head: dict[str, Any] = {"format": FORMAT, "version": VERSION, "card": _card(target), "versions": versions()}
    head["sha256"] = _digest(entries)
    lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    listed = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
    return "\n".join(["{", *lines, ' "rules": [', listed, " ]", "}", ""]).encode()


@functools.cache
def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


@functools.cache
def _followed(target: Target) -> tuple[Rule, ...]:
    found = Stored() if target.vendor == "cpu" or is_ignored() else stored(target)
    if found.trouble:
        message = f"portable_nsa: {found.path} is set aside: {found.trouble}. Run `portable-nsa tune` again"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return found.rules


def _trouble(content: Mapping[str, Any], target: Target) -> str | None:
    if (content["format"], content["version"]) != (FORMAT, VERSION):
        return f"it is version {content['version']} of {content['format']}, not version {VERSION} of {FORMAT}"
    if content["card"] != _card(target):
        return "it was measured on another card"
    then, now = content["versions"], versions()
    if changed := [name for name in sorted({*then, *now}) if then.get(name) != now.get(name)]:
        changes = (f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}" for name in changed)
        return f"it is stale, as {', '.join(changes)}"
    # Settings that nothing has checked could crash a server.
    return None if content["sha256"] == _digest(content["rules"]) else "it is damaged (its rules were changed)"


def _rules(content: Mapping[str, Any], source: str) -> tuple[Rule, ...]:
    return tuple(Rule.parse(entry, content["card"]["units"], source) for entry in content["rules"])


def _card(target: Target) -> dict[str, Any]:
    return {"name": target.name, "arch": target.kind, "units": target.units}


def _card_name(target: Target) -> str:
    return re.sub(r"\W+", "-", f"{target.name} {target.kind} {target.units}").strip("-").lower()


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
