"""Memory, with every access checked."""

import ctypes

import numpy as np
import torch

from .faults import MemoryFault

_SPACE_BITS = 40
_POISON = 0xFF


class Buffer:
    """Bytes that are read and written in rows, each at an offset of its own."""

    def __init__(self, name: str, data: np.ndarray) -> None:
        self.name, self.data = name, data

    def load(self, offsets: np.ndarray, size: int) -> np.ndarray:
        """uint8 [len(offsets), size]."""
        return self._rows(offsets, size)[offsets].view(np.uint8).reshape(-1, size)

    def store(self, offsets: np.ndarray, rows: np.ndarray) -> None:
        size = rows.shape[1]
        self._rows(offsets, size)[offsets] = np.ascontiguousarray(rows).view(f"V{size}")[:, 0]

    def _rows(self, offsets: np.ndarray, size: int) -> np.ndarray:
        _check(self.name, len(self.data), offsets, size)
        return np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=(1,))


class Private(Buffer):
    """A separate block of uninitialised bytes for each owner: LDS for workgroups, or scratch for lanes."""

    def __init__(self, name: str, owners: int, size: int) -> None:
        super().__init__(name, np.full(owners * size, _POISON, np.uint8))
        self.size = size

    def locate(self, owners: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
        _check(self.name, self.size, offsets, size)
        return owners * self.size + offsets


class GlobalMemory:
    """Each argument has an address space of its own, so a stray access never lands in another tensor unnoticed."""

    def __init__(self) -> None:
        self._spaces: dict[int, tuple[int, Buffer]] = {}

    def map_tensor(self, name: str, tensor: torch.Tensor) -> int:
        """The address of a tensor, which reaches from its first element to its last."""
        steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = (steps + 1) * tensor.element_size() if tensor.numel() else 0
        return self.map(name, np.ctypeslib.as_array((ctypes.c_uint8 * span).from_address(tensor.data_ptr())))

    def map(self, name: str, data: np.ndarray) -> int:
        space = len(self._spaces) + 1
        # In the middle of its space, and aligned as the real one is.
        address = (space << _SPACE_BITS) + (1 << _SPACE_BITS - 1) + data.ctypes.data % 4096
        self._spaces[space] = address, Buffer(name, data)
        return address

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        rows = np.empty((len(addresses), size), np.uint8)
        for own, start, buffer in self._by_space(addresses):
            rows[own] = buffer.load(addresses[own] - start, size)
        return rows

    def store(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        for own, start, buffer in self._by_space(addresses):
            buffer.store(addresses[own] - start, rows[own])

    def _by_space(self, addresses: np.ndarray) -> list[tuple[np.ndarray | slice, int, Buffer]]:
        spaces = addresses >> _SPACE_BITS
        single = spaces.min() == spaces.max()
        found = []
        for space in spaces[:1] if single else np.unique(spaces):
            if space not in self._spaces:
                raise MemoryFault(f"address {addresses[spaces == space][0]:#x} is in no tensor")
            found.append((slice(None) if single else spaces == space, *self._spaces[space]))
        return found


def _check(name: str, limit: int, offsets: np.ndarray, size: int) -> None:
    low, high = offsets.min(), offsets.max()
    if low < 0 or high + size > limit:
        raise MemoryFault(f"{size} bytes at offset {low if low < 0 else high} of {name}, which has {limit}")
