"""Repairs to SGLang's two-batch overlap. Each function wraps the original, which is its first argument."""

import copy
from collections.abc import Callable
from typing import Any

import torch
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


def allow_shared_picks(original: Callable[..., None], server_args: Any, hf_config: Any) -> None:
    """SGLang refuses models that share picks, since it drops them. Here only a pipeline's next stage would get none."""
    if server_args.pp_size > 1:
        original(server_args, hf_config)


def keep_picks(original: Callable[..., Any], attention: Any, state: Any) -> Any:
    """Wraps attention's `forward_core`. The first layers run on the whole step, and their picks serve both halves."""
    result = original(attention, state)
    picks = result[1] if attention.next_skip_topk and isinstance(result, tuple) else None
    if picks is not None:  # a dense or an empty step has none
        batch = state[2]
        if batch.tbo_parent_token_range:
            batch.shared_picks = picks
        for half in batch.tbo_children or ():
            half.shared_picks = picks[slice(*half.tbo_parent_token_range)]
    return result


def prepare_with_picks(original: Callable[..., None], attention: Any, state: Any) -> None:
    """Wraps attention's `op_prepare`, which starts a layer for one half."""
    half = state.forward_batch
    picks = getattr(half, "shared_picks", None) if attention.skip_topk else None
    if picks is None:
        original(attention, state)
        return
    if padding := len(state.positions) - len(picks):
        picks = torch.nn.functional.pad(picks, (0, 0, 0, padding), value=-1)
    hidden = state.pop("hidden_states_after_comm_pre_attn")
    state.attn_intermediate_state = attention.forward_prepare(
        state.positions, hidden, half, state.zero_allocator, prev_topk_indices=picks
    )
