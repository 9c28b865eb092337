"""Repairs to SGLang's two-batch overlap. Each function wraps the original, which is its first argument."""

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.forward_batch_info import ForwardMode

from . import faults
from .backend import Backend


def split_spec_info(original: Callable[..., Any], spec_info: Any, *args: Any, **kwargs: Any) -> Any:
    """Only cutting the tree mask needs the lengths on the host, and DSA never reads that mask."""
    if getattr(spec_info, "custom_mask", None) is not None and spec_info.seq_lens_cpu is None:
        spec_info = copy.copy(spec_info)
        spec_info.custom_mask = None
    return original(spec_info, *args, **kwargs)


def prepare_halves(original: Callable[..., None], preparer: type, batch: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang may cut a request of a mixed batch in two, but corrects the halves' lengths only for an extend."""
    if batch.forward_mode != ForwardMode.MIXED:
        original(preparer, batch, *args, **kwargs)
        return
    batch.forward_mode = ForwardMode.EXTEND
    try:
        original(preparer, batch, *args, **kwargs)
    finally:
        for part in (batch, *(batch.tbo_children or ())):
            part.forward_mode = ForwardMode.MIXED


def replay(original: Callable[..., None], backends: Any, view: Any) -> None:
    """Before a replay SGLang splits the batch again, by host lengths. The graph already plans both halves."""
    if not isinstance(backends.primary, Backend):
        original(backends, view)
        return
    for half in backends.children:
        faults.check(half.attn)
