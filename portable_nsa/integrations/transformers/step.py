"""One forward call as a batch: its real tokens, packed, and their plan."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import portable_nsa as nsa

from .cache import MOST_DRAFTS, PagedLayer, Pages
from .runtime import Runtime


class Prepared(NamedTuple):
    attn: nsa.SparseAttention
    plan: nsa.Plan
    cache: Any  # None in a layer that stores nothing
    window: tuple[nsa.Plan, nsa.Cache] | None


class Forward:
    """`mask` is on the host. It tells real tokens from padding, in the cached columns and then the `new` ones.

    Each sequence is a request. In a packed batch each document is, and `starts` marks their first tokens.
    """

    def __init__(
        self, runtime: Runtime, layers: dict[int, PagedLayer], mask: Tensor, new: int, starts: Tensor | None
    ) -> None:
        self.runtime, self._layers, self._mask, self._starts = runtime, layers, mask, starts
        self._fresh = fresh = mask[:, mask.shape[1] - new :]
        self._new_lens, lengths = fresh.sum(1), mask.sum(1)
        self._prefix_lens = lengths - self._new_lens
        self._real = None if fresh.all() else fresh.flatten().nonzero().squeeze(1)
        # A cache that has to grow takes a quarter more, so that copying it costs little for each token.
        needed = max(1, -(-int(lengths.max()) // runtime.page_size))
        self._width = max(layer.pages.width for layer in layers.values())
        self._width = self._width if needed <= self._width else needed + needed // 4 + 1
        self._ring = min(
            self._width, -(-(runtime.window + MOST_DRAFTS + max(new, MOST_DRAFTS)) // runtime.page_size) + 1
        )
        for layer in layers.values():
            layer.written = max(layer.written, mask.shape[1])
        self.shared_rows: dict[int | None, Tensor] = {}  # the latent values of the layers whose rows later ones read
        self._plans: dict[nsa.SparseAttention, nsa.Plan] = {}
        self.misfits: dict[int, Tensor] = {}  # by layer, whether its projection fails a token. `finish` reads them once

    def prepare(self, index: int, device: torch.device, dtype: torch.dtype) -> Prepared:
        layer = self._layers[index]
        window = None if layer.window is None else self._reserve(layer.window, device, dtype)[1:]
        return Prepared(*self._reserve(layer.pages, device, dtype), window)

    def pool(self, index: int, name: str, values: Tensor, gates: Tensor, bias: Tensor) -> Tensor:
        """`attn.pool` for the real tokens, with the layer's state of this name."""
        layer = self._layers[index]
        attn = self.runtime.attention(layer.formats.config, values.device)
        if name not in layer.states:
            layer.states[name] = attn.pool_state(len(self._mask), values.shape[2], num_draft_tokens=MOST_DRAFTS)
        return attn.pool(self._plans[attn], layer.states[name], self.pack(values), self.pack(gates), bias)

    def pack(self, values: Tensor) -> Tensor:
        """[sequences, new, ...] as [real tokens, ...]."""
        rows = values.flatten(0, 1)
        if self._real is None:
            return rows
        self._real = self._real.to(rows.device)
        return rows[self._real]

    def unpack(self, rows: Tensor) -> Tensor:
        """The reverse of `pack`, with zeros for padding."""
        if self._real is not None:
            padded = rows.new_zeros(self._fresh.numel(), *rows.shape[1:])
            rows = padded.index_copy_(0, self._real.to(rows.device), rows)
        return rows.unflatten(0, self._fresh.shape)

    def finish(self) -> None:
        """Only now do the rows count as cached, so a call that fails part of the way leaves the cache as it was."""
        for index, misfit in self.misfits.items():
            if misfit:
                raise nsa.UnsupportedError(
                    f"portable_nsa does not support layer {index}'s kv_b_proj: with its hooks and adapters, it is not "
                    "one matrix and bias for all of a sequence's tokens, so attention cannot absorb it. Beside a sink "
                    "it may have no bias, and with shared rows it may not round its input"
                )
        packed = self._starts is not None
        with self._naming_the_sequence():
            for plan in self._plans.values():
                plan.check(wait=packed)  # no call continues a packed one, to raise its fault
        for layer in self._layers.values():
            layer.mask, layer.packed = self._mask, packed

    def _reserve(
        self, pages: Pages, device: torch.device, dtype: torch.dtype
    ) -> tuple[nsa.SparseAttention, nsa.Plan, Any]:
        """Like layers on one device share a plan."""
        formats, attn = pages.formats, self.runtime.attention(pages.formats.config, device)
        width = self._ring if formats.config.window and formats.config == formats.config.sliding else self._width
        if attn not in self._plans:
            with self._naming_the_sequence():
                self._plans[attn] = attn.plan(self._batch(device, width))
        stores = formats.latent_format or formats.index_format
        return attn, self._plans[attn], pages.reserve(self._prefix_lens, width, device, dtype) if stores else None

    def _batch(self, device: torch.device, width: int) -> nsa.Batch:
        sequences, size = len(self._mask), self.runtime.page_size
        if self._starts is None:
            rows, columns = (
                torch.arange(count, dtype=torch.int32, device=device) for count in (sequences, self._width)
            )
            table = rows[:, None] * width + columns % width
            return nsa.Batch.extend(table, self._prefix_lens, self._new_lens, page_size=size)
        # Documents lie end to end in their row's pages, so the table holds slots.
        slots = self._fresh.cumsum(1) - 1 + torch.arange(sequences).unsqueeze(1) * width * size
        first = self._starts.nonzero().squeeze(1)
        lengths = first.diff(append=torch.tensor([len(self._starts)]))
        offsets = torch.arange(int(lengths.max()), dtype=torch.int32, device=device)
        table = slots[self._fresh][first].to(device, torch.int32).unsqueeze(1) + offsets
        return nsa.Batch.extend(table, torch.zeros_like(lengths), lengths, page_size=1)

    @contextlib.contextmanager
    def _naming_the_sequence(self) -> Iterator[None]:
        try:
            yield
        except nsa.InputError as error:
            if error.row is not None:
                error.args = (
                    f"{'sequence' if self._starts is None else 'document'} {error.row} of the batch: {error}",
                )
            raise
