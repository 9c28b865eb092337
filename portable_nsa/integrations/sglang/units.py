"""The multiprocessors that SGLang keeps for its communication, which it announces by limiting DeepGEMM."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_limits: list[int] = []


@contextlib.contextmanager
def limit(original: Callable[..., Any], num_sms: int | None) -> Iterator[None]:
    """Wraps `configure_deep_gemm_num_sms`, under which two-batch overlap runs a prefill."""
    depth = len(_limits)
    _limits.extend([num_sms] if num_sms else [])
    try:
        with original(num_sms):
            yield
    finally:
        del _limits[depth:]


def reserved(device: torch.device) -> int:
    if not _limits:
        return 0
    return max(0, torch.cuda.get_device_properties(device).multi_processor_count - _limits[-1])
