"""What a step means for each of its tokens, worked out one token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..contract.faults import MAX_POSITIONS
from .spec import Step

_NODES = 64


class Facts:
    """int64 tensors with an entry for each token. Padding has the slot -1, and sees nothing."""

    def __init__(self, step: Step, count: int, table: Tensor, page_size: int, cache_slots: int) -> None:
        """For the first `count` tokens of the step, or for all of them and padding up to `count`."""
        self._table, self._page_size, self._cache_pages = table, page_size, cache_slots // page_size
        capacity = min(table.shape[1] * page_size, MAX_POSITIONS)
        padding = [0, 0, 0, 0, -1]
        numbers, lineages = [], []
        for row, prefix, new, parents in step.requests():
            for node in range(new):
                line = None if parents is None else _lineage(parents, node)
                if prefix < 0 or not 0 <= row < len(table) or prefix + node >= capacity or line == []:
                    numbers.append(padding)
                else:
                    depth, parent = (node, node - 1) if line is None else (len(line) - 1, [*line, -1][1])
                    numbers.append([row, prefix, prefix + node + 1, prefix + depth, parent])
                lineages.append([other in line for other in range(_NODES)] if line else [False] * _NODES)
        kept = min(count, step.num_tokens)
        numbers = (numbers[:kept] + [padding] * count)[:count]
        lineages = (lineages[:kept] + [[False] * _NODES] * count)[:count]
        columns = torch.tensor(numbers, dtype=torch.int64, device=table.device).view(count, 5).T
        self.rows, self.prefixes, stops, self.positions, self.parents = columns
        self.slots = self.locate(self.rows, stops - 1)
        self.visible = stops * (self.slots >= 0)  # one more than the position at which it is stored
        lineage = torch.tensor(lineages, dtype=torch.bool, device=table.device).view(count, _NODES)
        self.lineage = None if step.parents is None else lineage  # in a tree, its ancestors and itself

    def sees(self, which: slice, positions: Tensor) -> Tensor:
        """bool [tokens, n], for `positions` of shape [n] or [tokens, n]."""
        seen = (positions >= 0) & (positions < self.visible[which, None])
        if self.lineage is None:
            return seen
        node = positions - self.prefixes[which, None]
        return seen & ((node < 0) | self.lineage[which].gather(1, node.clamp(0, _NODES - 1)))

    def locate(self, rows: Tensor, positions: Tensor) -> Tensor:
        """The slots of positions, and -1 for those outside the table or the cache."""
        columns, width = positions.long() // self._page_size, self._table.shape[1]
        pages = self._table[rows, columns.clamp(0, width - 1)].long()
        inside = (columns >= 0) & (columns < width) & (pages >= 0) & (pages < self._cache_pages)
        return torch.where(inside, pages * self._page_size + positions % self._page_size, -1)


def _lineage(parents: Sequence[int], node: int) -> list[int]:
    """The node, then its ancestors up to the root. Empty if the way there is malformed."""
    line = [node]
    while line[-1] and 0 <= parents[line[-1]] < line[-1]:
        line.append(parents[line[-1]])
    return line if line[-1] == 0 and parents[0] == -1 else []
