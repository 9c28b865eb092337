"""One forward call as a batch: its real tokens, packed, and their plan."""

import torch
from torch import Tensor

import portable_nsa as nsa

from .cache import PAGE_SIZE, PagedLayer


class Step:
    """`mask` is on the host. It tells real tokens from padding, in the cached columns and then the `new` ones."""

    def __init__(self, layers: list[PagedLayer], mask: Tensor, new: int, kernels: str | dict[str, str]) -> None:
        self.layers, self._mask, self._kernels = layers, mask, kernels
        fresh = mask[:, mask.shape[1] - new :]
        self._new_lens, lengths = fresh.sum(1), mask.sum(1)
        self._prefix_lens = lengths - self._new_lens
        self._real = None if fresh.all() else fresh.flatten().nonzero().squeeze(1)
        self._shape = fresh.shape
        # A cache that has to grow takes a quarter more, so that copying it costs little for each token.
        needed, width = max(1, -(-int(lengths.max()) // PAGE_SIZE)), layers[0].width
        self._width = width if needed <= width else needed + needed // 4 + 1
        self._plans: dict[torch.device, tuple[nsa.SparseAttention, nsa.Plan]] = {}

    def prepare(self, layer: int, device: torch.device) -> tuple[nsa.SparseAttention, nsa.Plan, nsa.Cache]:
        """Layers on one device share a plan."""
        sequences = len(self._mask)
        if device not in self._plans:
            attn = nsa.SparseAttention(self.layers[layer].formats.config, device=device, kernels=self._kernels)
            table = torch.arange(sequences * self._width, dtype=torch.int32, device=device).view(sequences, -1)
            batch = nsa.Batch.extend(table, self._prefix_lens, self._new_lens, page_size=PAGE_SIZE)
            self._plans[device] = attn, attn.plan(batch)
        return *self._plans[device], self.layers[layer].reserve(sequences, self._width, device)

    def pack(self, values: Tensor) -> Tensor:
        """[sequences or 1, new, n] as [real tokens, n]."""
        rows = values.expand(*self._shape, -1).flatten(0, 1)
        if self._real is None:
            return rows
        self._real = self._real.to(rows.device)
        return rows[self._real]

    def unpack(self, rows: Tensor) -> Tensor:
        """The reverse of `pack`, with zeros for padding."""
        if self._real is not None:
            rows = rows.new_zeros(self._shape.numel(), rows.shape[1]).index_copy_(0, self._real.to(rows.device), rows)
        return rows.unflatten(0, self._shape)

    def finish(self) -> None:
        """Only now do the rows count as cached, so a call that fails part of the way leaves the cache as it was."""
        for layer in self.layers:
            layer.mask = self._mask
