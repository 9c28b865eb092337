"""torch's process-wide settings that engines change."""

import contextlib

import torch


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


MODES = {
    "default-bf16": lambda device: default_dtype(torch.bfloat16),
    "default-fp64": lambda device: default_dtype(torch.float64),
    "default-device": lambda device: torch.device("meta"),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "inference": lambda device: torch.inference_mode(),
}
