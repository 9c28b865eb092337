"""Tells one graph capture from another."""

import torch

from .target import capturing


def queue(device: torch.device) -> object:
    """Equal for two launches only if the first runs before the second, and whenever the second does.

    That is so on one stream, outside a capture or within the same one.
    """
    if device.type != "cuda":
        return None
    stream = torch.cuda.current_stream(device).cuda_stream
    if not capturing(device):
        return stream
    try:
        from cuda.bindings import driver

        status, _, capture, *_ = driver.cuStreamGetCaptureInfo(stream)
    except (ImportError, RuntimeError):  # as on ROCm
        return object()
    return object() if int(status) else (stream, int(capture))
