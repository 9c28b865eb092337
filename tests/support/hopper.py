"""An H100 that launches nothing. Importing this needs cuda-bindings."""

import contextlib
from unittest import mock

import torch

from portable_nsa.backends.cuda.hopper import score
from portable_nsa.backends.cuda.jit import program as jit
from portable_nsa.devices import target
from portable_nsa.devices.target import Target

H100 = Target("cuda", "sm_90", 132, 227 << 10)
KERNELS = {"plan": "reference"} | dict.fromkeys(("store", "score", "topk", "attend"), "hopper")


@contextlib.contextmanager
def launches():
    """Yields a list of the programs that an H100 would launch. None of them runs."""
    programs = []
    stand_ins = {
        "launch": lambda program, *_, **__: programs.append(program),
        "clusters_at_once": lambda _, device, size: 132 // size,
        "cubin": b"",
        "load": lambda program, device: None,
    }
    with (
        mock.patch.object(target, "CPU", H100),
        mock.patch.object(score, "tensor_map", lambda *facts: repr(facts).encode()),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        mock.patch.multiple(jit.Program, **stand_ins),
    ):
        yield programs
