"""Finds the documents of a packed batch, in which a row holds several sequences."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import portable_nsa as nsa


def starts(kwargs: Mapping[str, Any], real: Tensor, past: int) -> Tensor | None:
    """Whether each of the `real` tokens begins a document, or None if no row holds more than one."""
    sequences = real.nonzero()[:, 0]
    first = sequences.diff(prepend=torch.tensor([-1])) != 0
    if kwargs.get("cu_seq_lens_q") is not None:
        found = _from_bounds(kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k"), real, past)
        if (first & ~found).any():
            raise nsa.InputError("cu_seq_lens_q: expected a bound at the start of each row of the batch")
    elif (position_ids := _text_positions(kwargs.get("position_ids"))) is not None and real.shape[1] > 1:
        found = _from_positions(position_ids.cpu().expand(real.shape), real, first)
    else:
        return None
    if torch.equal(found, first):
        return None
    if past:
        raise nsa.UnsupportedError("portable_nsa does not support packed sequences on a cache that holds tokens")
    return found


def positions(begins: Tensor, real: Tensor) -> Tensor:
    """Each token's position in its document, in the batch's shape."""
    tokens = torch.arange(len(begins))
    within = tokens - (tokens * begins).cummax(0).values
    return torch.zeros(real.shape, dtype=torch.long).masked_scatter_(real, within)


def _text_positions(position_ids: Tensor | None) -> Tensor | None:
    """A multimodal model has three axes, which need not ascend, and may put the text's own before them."""
    if position_ids is None or position_ids.dim() < 3:
        return position_ids
    return position_ids[0] if len(position_ids) == 4 else None


def _from_bounds(of_queries: Any, of_keys: Any, real: Tensor, past: int) -> Tensor:
    """The bounds count either all of the batch's columns, or only its real tokens."""
    bounds, tokens = torch.as_tensor(of_queries).cpu(), int(real.sum())
    is_list = bounds.dim() == 1 and len(bounds) > 1 and not bounds.is_floating_point()
    if not is_list or bounds[0] != 0 or int(bounds[-1]) not in (real.numel(), tokens) or (bounds.diff() < 0).any():
        raise nsa.InputError(f"cu_seq_lens_q: expected integers that ascend from 0 to {tokens}, got {bounds}")
    if of_keys is not None and torch.as_tensor(of_keys).diff().tolist() != (bounds.diff() + past).tolist():
        raise nsa.UnsupportedError("portable_nsa does not support a cu_seq_lens_k that differs from cu_seq_lens_q")
    places = torch.arange(tokens) if bounds[-1] == tokens else real.flatten().nonzero().squeeze(1)
    return torch.bucketize(places, bounds.long(), right=True).diff(prepend=torch.tensor([0])) != 0


def _from_positions(position_ids: Tensor, real: Tensor, first: Tensor) -> Tensor:
    values = position_ids[real]
    restarts = (values.diff(prepend=values[:1]) <= 0) & ~first
    if restarts.any():
        lowest = position_ids.masked_fill(~real, values.max()).amin(1, keepdim=True).expand(real.shape)[real]
        if (values != lowest)[restarts].any():
            raise nsa.UnsupportedError(
                "portable_nsa does not support position_ids that neither ascend nor start again from the row's lowest"
            )
    return restarts | first
