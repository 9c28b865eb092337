"""What the peers' stages pass to each other."""

import torch
from torch import Tensor

from ...devices import target
from ..data import WorkloadData


class Operands:
    """A table row for each token, and each copy's picks, which name rows as the peers' attention takes them."""

    def __init__(self, data: WorkloadData) -> None:
        self.data, config, workload = data, data.config, data.workload
        self.on_hopper = target.of(data.device).arch == "sm_90"
        self.lengths = data.visible // config.ratio  # in keys
        # Engines dequantise the context before a prefill, so there a pick's position is its row.
        self.gathered = workload.prefill and workload.latent_format == "fp8"
        self.reads_fp8 = workload.latent_format == "fp8" and not self.gathered
        self.tables = [pages.repeat_interleave(workload.new, 0) for pages in data.page_tables]
        if self.gathered:
            self.tables = [torch.arange(table.shape[1]).to(table).expand_as(table).clone() for table in self.tables]
        # Whole groups and a tail make an odd number, which FlashMLA needs padded to its tile.
        tile = 1 if config.pool == 1 else 64 if self.reads_fp8 else 128
        width = -(-config.max_picks // tile) * tile
        self.picks = [data.visible.new_full((workload.tokens, width), -1) for _ in self.tables]
        self.blocks = [data.visible.new_full((workload.tokens, config.blocks), -1) for _ in self.tables]

    def take(self, picks: list[Tensor]) -> None:
        """Each copy's positions, in place of a peer's selection."""
        for copy, positions in enumerate(picks):
            rows = positions if self.gathered else self.data.slots_of(copy, positions)
            self.picks[copy][:, : rows.shape[1]] = rows

    def take_every_row(self) -> None:
        data = self.data
        positions = torch.arange(data.config.max_picks, device=data.device)
        self.take([torch.where(positions < data.visible[:, None] // data.config.stride, positions, -1)] * data.copies)

    def counts(self) -> Tensor:
        """Each token's valid picks, which come first."""
        return (self.picks[0] >= 0).sum(1, dtype=torch.int32)
