"""A copy of `req_to_token` by pages, taken before each step.

SGLang's scheduler rewrites its table as soon as a step has started, and the vendors' kernels need whole pages.
"""

import weakref
from typing import Any

import torch
from sglang.srt.environ import envs
from torch import Tensor

_TABLES: weakref.WeakKeyDictionary[Any, "PageTable"] = weakref.WeakKeyDictionary()


def of(pool: Any, page_size: int) -> "PageTable":
    """The target's and the draft's backends share SGLang's table, and so share the copy."""
    if pool not in _TABLES:
        _TABLES[pool] = PageTable(pool.req_to_token, page_size)
    return _TABLES[pool]


class PageTable:
    """Its rows are SGLang's own, so a fault names a `req_pool_idx`."""

    def __init__(self, slots: Tensor, page_size: int) -> None:
        self.page_size, self.is_copy = page_size, page_size > 1
        self._first_slots = slots[:, ::page_size]
        with torch.inference_mode(False):
            self.pages = slots.new_zeros(self._first_slots.shape) if self.is_copy else slots
        if not self.is_copy:  # one would take gigabytes, so the scheduler's writes queue behind the whole step
            envs.SGLANG_ENABLE_WAR_BARRIER.set(True)
            envs.SGLANG_FORCE_COARSE_WAR_BARRIER.set(True)

    def refresh(self, rows: Tensor, longest: int | None = None) -> Tensor:
        """Copies these rows, and gives the table. A known `longest` request narrows it, which saves scoring passes."""
        width = None if longest is None else 1 << (longest // self.page_size).bit_length()
        pages = self.pages[:, :width]
        if self.is_copy:
            pages[rows] = self._first_slots[rows, :width] // self.page_size
        return pages
