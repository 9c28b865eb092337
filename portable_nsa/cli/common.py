"""What the subcommands share: options, and the description of the machine."""

import argparse
import contextlib
import importlib.metadata
import os
import platform

import torch

from .. import __version__
from ..config import _EXTENDED_PRESETS, _PRESETS, Config
from ..devices import target
from ..errors import InputError
from ..ops import OPERATIONS
from ..runtime import dispatch

PROGRAM = "portable-nsa"
MODELS_HELP = f"{', '.join(_PRESETS)}, a checkpoint folder or a config.json"
KERNELS_HELP = "auto, native, portable, reference, a provider's name, or OPERATION=NAME pairs joined by commas"


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the current GPU, or else the CPU)")


def kernel_choice(text: str) -> dispatch.Choice:
    """`--kernels` as the library's argument. Among pairs, a bare name serves the operations that are left."""
    items = [item.strip().rpartition("=") for item in text.split(",")]
    rest = [name for operation, _, name in items if not operation] or ["auto"]
    if len(rest) > 1:
        raise InputError(f"kernels: expected one name, or OPERATION=NAME pairs, got {text!r}")
    choice = dict.fromkeys(OPERATIONS, rest[0]) | {op: name for op, _, name in items if op}
    dispatch.normalise(choice)
    return choice


def model_config(name: str, tp: int) -> Config:
    """`--model` and `--tp` as one rank's Config."""
    if name.lower() in _PRESETS | _EXTENDED_PRESETS:
        return Config.preset(name.lower(), tp)
    if not name or not os.path.lexists(os.path.expanduser(name)):
        raise InputError(f"--model: expected {MODELS_HELP}, got {name!r}")
    return Config.from_pretrained(name, tp)


def environment(device: torch.device) -> dict[str, str | None]:
    on_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU ({platform.machine()})",
        "arch": target.of(device).arch,
        "portable_nsa": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "triton": _triton_version(),
    }


def headline(environment: dict[str, str | None]) -> str:
    versions = (f"{name} {value}" for name, value in environment.items() if value and name not in ("device", "arch"))
    return f"{environment['device']}, {environment['arch']}; {', '.join(versions)}"


def _triton_version() -> str | None:
    # torch's GPU builds bring Triton under several names.
    for name in ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None
