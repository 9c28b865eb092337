"""Makes CPU tensors pass for those of an absent GPU, so that dispatch and Triton do what they would do on it."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from portable_nsa.devices import target
from portable_nsa.devices.target import Target

CARDS = {
    "gfx950": Target("rocm", "gfx950", 256, 160 << 10),  # MI355X
    "gfx942": Target("rocm", "gfx942", 304, 64 << 10),  # MI300X
    "sm_80": Target("cuda", "sm_80", 108, 163 << 10),  # A100
    "sm_89": Target("cuda", "sm_89", 142, 99 << 10),  # L40S
    "sm_90": Target("cuda", "sm_90", 132, 227 << 10),  # H100
    "sm_100": Target("cuda", "sm_100", 148, 227 << 10),  # B200
    "sm_120": Target("cuda", "sm_120", 170, 99 << 10),  # RTX 5090
}

# Receives each launch: the compiled kernel, its grid, and its arguments by position, constants included.
Launch = Callable[[CompiledKernel, tuple[int, int, int], tuple[Any, ...]], object]


@contextlib.contextmanager
def pretend(card: Target, launch: Launch) -> Iterator[None]:
    """Triton still refuses a launch that needs more shared memory than the card has."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1")

    def runner(kernel: CompiledKernel) -> Callable[..., object]:
        kernel._init_handles()
        # After the grid come the stream, the function, two kinds of metadata and two hooks.
        return lambda x, y, z, *rest: launch(kernel, (x, y, z), rest[6:])

    with (
        mock.patch.object(target, "CPU", card),
        mock.patch.object(triton.runtime.driver, "_active", _driver(card)),
        mock.patch.object(CompiledKernel, "run", property(runner)),
    ):
        yield


def _driver(card: Target) -> SimpleNamespace:
    amd = card.vendor == "rocm"
    gpu = GPUTarget("hip", card.arch, 64) if amd else GPUTarget("cuda", int(card.arch.removeprefix("sm_")), 32)
    return SimpleNamespace(
        get_current_target=lambda: gpu,
        get_current_device=lambda: card.arch,  # Triton keeps compiled kernels apart by device
        get_current_stream=lambda _: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        launcher_cls=lambda *_: None,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": card.shared_memory, "multiprocessor_count": card.units},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
        ),
    )
