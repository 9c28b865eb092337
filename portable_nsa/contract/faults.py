"""What only the device can tell is wrong, and how that reaches the host without a wait."""

import enum

import torch
from torch import Tensor

from ..devices.target import capturing
from ..errors import CapacityError, InputError

# 2^20 of context, and room for the drafts that `table_width` adds past it.
MAX_POSITIONS = (1 << 20) + 1024
# A queued kernel may store to a record after its owner has gone, so torch must not hand those few bytes out again.
_NEVER_FREED: list[Tensor] = []


class Fault(enum.IntEnum):
    """The entries of `Tokens.faults`. A kernel raises one with a single store of `word(who, size)`.

    `who` is the request's row of the table, or where it has none, its number in the batch.
    """

    CAPACITY = 0  # size: the positions that the request needs
    ROW = 1  # who: its number; size: 1 more than its row, or 0 for a negative one
    SLOT = 2
    NEW_LENS = 3  # who: its number, or -1 if the sum is at fault
    PARENTS = 4
    LOGITS = 5
    STATE = 6


def word(who: int = -1, size: int = 0) -> int:
    """All that is known of a fault, in 64 bits, so that the host never sees half of it. It is never 0."""
    return size << 32 | who + 2


class FaultRecord:
    """An int64 for each Fault, which all plans of a `SparseAttention` share.

    On a GPU they lie in pinned host memory. Kernels store to it across the bus, and only when something is wrong.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        pinned = device.type == "cuda"
        with torch.inference_mode(False):
            self.words = torch.zeros(len(Fault), dtype=torch.int64, device="cpu", pin_memory=pinned)
        if pinned:
            _NEVER_FREED.append(self.words)

    def __reduce__(self) -> tuple[type, tuple[torch.device]]:
        return FaultRecord, (self._device,)  # a copy of pinned memory would not be pinned

    def raise_reported(self) -> None:
        """Raises for what has arrived, and forgets it. An error would end a capture, so there it waits its turn."""
        words = self.words.tolist()
        if not any(words) or capturing(self._device):
            return
        found = [(fault, (bits & 0xFFFFFFFF) - 2, bits >> 32) for fault, bits in zip(Fault, words, strict=True) if bits]
        for fault, _, _ in found:
            self.words[fault] = 0
        kind = CapacityError if found[0][0] in (Fault.CAPACITY, Fault.ROW, Fault.SLOT) else InputError
        error = kind(f"{'; '.join(_cause(*each) for each in found)}. The device found this in an earlier call")
        error.row = next((who for fault, who, _ in found if who >= 0 and fault not in _BY_NUMBER), None)
        raise error


_BY_NUMBER = (Fault.ROW, Fault.NEW_LENS)


def _cause(fault: Fault, who: int, size: int) -> str:
    request = "a request" if who < 0 else f"request {who}" if fault in _BY_NUMBER else f"the request in row {who}"
    if fault is Fault.CAPACITY and size > MAX_POSITIONS:
        return f"prefix_lens: {request} needs {size} positions, but the library's limit is {MAX_POSITIONS}"
    if fault is Fault.ROW and not size:
        return f"rows: the row of {request} is negative, so it was treated as padding"
    if fault is Fault.NEW_LENS and who < 0:
        return "new_lens: their sum exceeds num_tokens, so the last tokens were dropped"
    return {
        Fault.CAPACITY: f"table: {request} needs {size} positions, and those past the table were treated as padding",
        Fault.ROW: f"rows: {request} needs a table of at least {size} rows, so it was treated as padding",
        Fault.SLOT: f"table: {request} uses an entry that is outside the cache, so those positions were left out",
        Fault.NEW_LENS: f"new_lens: the length of {request} is negative",
        Fault.PARENTS: f"parents: in the tree of {request}, the root's parent is not -1 or a child precedes its parent",
        Fault.LOGITS: f"target_logits: {request} has a row with nothing but NaN and -inf, so its result ends there",
        Fault.STATE: f"state: it lacks earlier tokens of a group of {request}, so that group was pooled to NaN. Either "
        "its ring is too short for the drafts that were rejected, or those tokens were never pooled into this row",
    }[fault]
