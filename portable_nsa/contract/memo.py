"""What a provider derives from a plan once a step, and not in each layer."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..devices.target import capturing

# Takes a plan's Tokens and then its own arguments, and launches without waiting. The shapes follow from the arguments.
Derive = Callable[..., tuple[Tensor, ...]]
_MOST_KEPT = 8  # each costs every update a few launches


@dataclasses.dataclass
class _Kept:
    tensors: tuple[Tensor, ...]
    first_fill: torch.cuda.Event | None
    used: bool = True  # since the last update
    captured: bool = False


class StepMemo:
    """Keeps results at fixed addresses, and derives them again at each update, so that a captured graph sees them.

    Where an update could be missed, nothing is kept, and each call derives its own.
    """

    def __init__(self, tokens_each: float, batch_invariant: bool = False) -> None:
        # Of a request, in the batch that the host planned last. A replay may bring any other, so it is only a hint.
        self.tokens_each = tokens_each
        self.batch_invariant = batch_invariant
        self._kept: dict[tuple[Derive, tuple[Hashable, ...]], _Kept] = {}
        self._closed = False  # a captured update derives only what was kept at its capture

    def __reduce__(self) -> tuple[type, tuple[float, bool]]:
        return StepMemo, (self.tokens_each, self.batch_invariant)  # a provider's functions cannot be copied

    def get(self, tokens: Any, derive: Derive, *arguments: Hashable) -> tuple[Tensor, ...]:
        """`derive(tokens, *arguments)`, which must not read the table, since each layer reads that live."""
        device = tokens.slots.device
        if kept := self._kept.get((derive, arguments)):
            kept.used = True
            if capturing(device):
                kept.captured = True
            elif kept.first_fill:
                kept.first_fill.wait()  # an earlier layer may have run on another stream
            return kept.tensors
        if self._closed or len(self._kept) >= _MOST_KEPT or capturing(device):
            return derive(tokens, *arguments)
        with torch.inference_mode(False):
            tensors = derive(tokens, *arguments)
        filled = torch.cuda.current_stream().record_event() if device.type == "cuda" else None
        self._kept[derive, arguments] = _Kept(tensors, filled)
        return tensors

    def refresh(self, tokens: Any, num_tokens: int, num_requests: int) -> None:
        """Follows the planner's launch. What neither the last step nor any graph has used is forgotten."""
        if num_tokens and num_requests:
            self.tokens_each = num_tokens / num_requests
        in_graph = capturing(tokens.slots.device)
        self._closed |= in_graph
        self._kept = {key: kept for key, kept in self._kept.items() if kept.used or kept.captured or in_graph}
        for (derive, arguments), kept in self._kept.items():
            kept.first_fill, kept.used, kept.captured = None, False, kept.captured or in_graph
            for old, new in zip(kept.tensors, derive(tokens, *arguments), strict=True):
                old.copy_(new)
