"""Poisons uninitialised memory, and surrounds it with guard bytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..reference.compare import Mismatch

NAN_BYTE = 0xFF  # NaN in every float dtype but e4m3fnuz
HUGE_BYTE = 0x7F  # 3.4e38 in fp32, and far out of range as an index
_GUARD_BYTE = 0xA5
_GUARD_BYTES = 4096  # keeps the allocator's alignment
_MOST_BYTES = 1 << 30  # a larger buffer stays untouched, so that a CPU never commits its pages
_UNINITIALISED = (torch.empty, torch.empty_like, Tensor.new_empty)


class Guards(TorchFunctionMode):
    """While active, this treats what `torch.empty` and its kin return: outputs, caches and a kernel's own scratch.

    Floats are filled with `float_byte`. Integers get HUGE_BYTE, since 0xFF would read as -1, a legal pick.
    """

    def __init__(self, device: torch.device, float_byte: int = NAN_BYTE, fenced: bool = True) -> None:
        super().__init__()
        self._device, self._float_byte, self._fenced = device, float_byte, fenced
        self._buffers: list[tuple[Tensor, str]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _UNINITIALISED or result.device != self._device or result.requires_grad:
            return result
        if not 0 < result.nbytes <= _MOST_BYTES or not result.is_contiguous() or result.dtype == torch.bool:
            return result
        if self._fenced:
            buffer = torch.full(
                (result.nbytes + 2 * _GUARD_BYTES,), _GUARD_BYTE, dtype=torch.uint8, device=self._device
            )
            self._buffers.append((buffer, f"a {result.dtype} buffer of shape {list(result.shape)}"))
            result = buffer[_GUARD_BYTES:-_GUARD_BYTES].view(result.dtype).view(result.shape)
        result.view(-1).view(torch.uint8).fill_(self._float_byte if result.is_floating_point() else HUGE_BYTE)
        return result

    def check(self) -> None:
        """Raises if a guard byte has changed."""
        fences = [torch.cat([buffer[:_GUARD_BYTES], buffer[-_GUARD_BYTES:]]) for buffer, _ in self._buffers]
        for which, byte in (torch.stack(fences) != _GUARD_BYTE).nonzero()[:1].tolist() if fences else ():
            before = byte < _GUARD_BYTES
            place = f"{_GUARD_BYTES - byte} bytes before" if before else f"{byte - _GUARD_BYTES} bytes past the end of"
            raise Mismatch(f"stray write {place} {self._buffers[which][1]}")
