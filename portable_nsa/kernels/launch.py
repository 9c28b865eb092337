"""How kernels are declared and sized."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor


def launchable(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised on the alignment of the named pointers and strides and on no other value.

    By default Triton compiles again whenever an integer becomes 1 or a multiple of 16, as lengths do all the time.
    """

    def declare(kernel: Callable[..., None]) -> Any:
        parameters = inspect.signature(kernel).parameters
        if unknown := set(aligned) - set(parameters):
            raise TypeError(f"{kernel.__name__} has no parameter {', '.join(sorted(unknown))}")
        runtime = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
        return triton.jit(kernel, do_not_specialize=[name for name in runtime if name not in aligned])

    return declare


def strided(tensor: Tensor | None, count: int) -> tuple[Any, ...] | None:
    """A tensor and its leading strides as one argument, on whose alignments Triton specialises."""
    return None if tensor is None else (tensor, *tensor.stride()[:count])


def padded(size: int, least: int = 1) -> int:
    """The least power of two that holds `size` and `least`."""
    return 1 << (max(size, least) - 1).bit_length()


def blocks(size: int, block: int) -> int:
    return -(-size // block)
