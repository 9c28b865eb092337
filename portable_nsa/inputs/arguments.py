"""Checks and conversions of callers' arguments. None of them reads the device."""

import functools
import json
import math
import operator
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

INTEGER_DTYPES = (torch.int32, torch.int64)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# A list, tuple, NumPy array, or int32 or int64 tensor on any device.
Integers = Sequence[int] | Tensor | Any


class Fixed:
    """Its public attributes are set once, since plans, kernels and graphs are made for their values."""

    def __setattr__(self, name: str, value: object) -> None:
        if name[0] != "_" and not callable(value) and vars(self).get(name, value) is not value:
            raise AttributeError(f"{name}: it is fixed. Make another {type(self).__name__}")
        super().__setattr__(name, value)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int in `low..high`. Tensors are refused, since reading one could wait for the device."""
    if type(value) is int or _is_index(value):
        number = operator.index(value)
        if number >= low and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise InputError(f"{name}: expected an integer {bounds}, got {describe(value)}")


def size(name: str, value: Any, low: int) -> int:
    """`integer`, for a count that kernels hold in 32 bits."""
    return integer(name, integer(name, value, low), low, 2**31 - 1)


def _is_index(value: Any) -> bool:
    if isinstance(value, bool | Tensor):
        return False
    try:
        operator.index(value)  # every NumPy array has `__index__`, and most refuse it
    except TypeError:
        return False
    return True


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise InputError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {describe(value)}")


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name}: expected a {kind.__name__}, got {describe(value)}")


def integers(
    name: str, value: Integers, *, ranks: Collection[int] = (1,), length: int | None = None, columns: int | None = None
) -> Tensor:
    """`value` as an integer tensor. A tensor is passed through, so later changes to it are seen."""
    tensor = value if isinstance(value, Tensor) else host_tensor(value, None, columns)
    if tensor is None or tensor.dtype not in INTEGER_DTYPES or tensor.dim() not in ranks:
        dims = " or ".join(f"{rank}-D" for rank in ranks)
        raise InputError(f"{name}: expected {dims} int32 or int64 values, got {describe(value)}")
    if length is not None and tensor.shape[0] != length:
        raise InputError(f"{name}: expected {length} values, got {tensor.shape[0]}")
    return tensor


def host_tensor(value: Any, dtype: torch.dtype | None, columns: int | None = None) -> Tensor | None:
    """A copy of numbers on the host, or None if `value` is anything else. `[]` stands for no rows of `columns`."""
    try:
        tensor = torch.tensor(_plain(value), dtype=dtype, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    if tensor.numel():
        return tensor
    shape = getattr(value, "shape", tensor.shape)  # an empty list has lost an array's other sizes
    return tensor.to(dtype or torch.int64).view((0, columns) if columns and shape == (0,) else shape)


def _plain(value: Any) -> Any:
    """Nested lists of Python's own numbers."""
    if isinstance(value, Tensor) and not value.is_cpu:
        raise TypeError("reading it would wait for the device")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [item if type(item) in (int, float) else _plain(item) for item in value]
    return value


def tensor(
    name: str, value: object, shape: Sequence[int | None], dtypes: Collection[torch.dtype], device: torch.device
) -> Tensor:
    """`value`, checked. None in `shape` allows any size."""
    if isinstance(value, Tensor) and value.dtype in dtypes and value.device == device:
        sizes = value.shape
        if sizes == shape or (
            len(sizes) == len(shape) and all(want in (None, got) for want, got in zip(shape, sizes, strict=True))
        ):
            return value
    wanted = ", ".join("any" if want is None else str(want) for want in shape)
    kinds = " or ".join(map(str, dtypes))
    raise InputError(f"{name}: expected a {kinds} tensor of shape [{wanted}] on {device}, got {describe(value)}")


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """A device with its index filled in. None is the current GPU, or the CPU where there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device: expected 'cpu', 'cuda' or 'cuda:N', got {describe(device)}") from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise InputError(f"device: expected 'cpu', 'cuda' or 'cuda:N' (ROCm GPUs are 'cuda' too), got '{resolved}'")
    if (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: got '{resolved}', but this torch sees {torch.cuda.device_count()} GPUs")
    return resolved if resolved.index is not None else torch.device("cuda", torch.cuda.current_device())


def on_device(name: str, value: Tensor, device: torch.device) -> Tensor:
    """`value` on `device`, without waiting for it."""
    if value.device == device:
        return value
    if device.type != "cuda" or not value.is_cpu:
        return value.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise InputError(f"{name}: expected a tensor on {device} while a graph is captured, got values on the host")
    # A private staging copy lets the caller change `value` while the transfer is still queued.
    staged = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True).copy_(value)
    return staged.to(device, non_blocking=True)


def is_vector_aligned(value: Tensor) -> bool:
    """Whether each innermost row is contiguous and starts on a 16-byte boundary, as wide loads need."""
    strides = value.stride()
    return strides[-1] == 1 and (value.data_ptr() | math.gcd(*strides[:-1]) * value.itemsize) % 16 == 0


@functools.lru_cache(maxsize=4096)
def interned(*facts: object) -> object:
    """Stands for the facts in a key, and is quicker to compare. Different facts never share one."""
    return object()


def json_file(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
