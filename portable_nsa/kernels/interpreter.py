"""Mends Triton's interpreter, so that kernels run on a CPU give what they give on a GPU.

As shipped (3.6 to 3.9) it does bf16 arithmetic on the raw bits, misrounds casts to bf16 and fp8, and under NumPy 2.4
cannot loop to a bound computed in the kernel. The mends replace private methods, and touch nothing else.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# NumPy lacks these, so the interpreter holds their bits in unsigned integers.
_HELD_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}


@functools.cache
def install() -> None:
    """Applies the mends, once. They matter only under TRITON_INTERPRET=1."""
    builder = interpreter.InterpreterBuilder
    for owner, name, mend in (
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast_rounded),
        (builder, "binary_op", _binary),
        (builder, "create_dot", _dot),
        (builder, "create_histogram", _histogram),
        (interpreter, "_patch_lang_tensor", _allow_as_index),
        (interpreter.GridExecutor, "__call__", _launch),
        (interpreter.InterpretedFunction, "__call__", _call_helper),
    ):
        setattr(owner, name, _wrap(getattr(owner, name), mend))
    # They skip NaN, as a GPU does.
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    # A loop's variable is a plain int here, and Triton's constexpr cannot stand to the right of its `%`.
    interpreter.tl.constexpr.__rmod__ = lambda self, left: left % self.value
    # The overflow checks are computed for every integer operation and then dropped, except in debug mode.
    running = interpreter.interpreter_builder
    running.options = dataclasses.replace(running.options, sanitize_overflow=False)


def _wrap(original: Callable[..., Any], mend: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: mend(original, *args, **kwargs)


def _widen(value: Any) -> Any:
    dtype = _HELD_AS_BITS.get(value.dtype.scalar.name)
    if dtype is None:
        return value
    bits = torch.from_numpy(np.array(value.data).view(f"int{8 * dtype.itemsize}"))
    return interpreter.TensorHandle(bits.view(dtype).float().numpy(), tl.float32)


def _narrow(data: Any, kind: Any) -> Any:
    dtype = _HELD_AS_BITS[kind.name]
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)  # a GPU's cast saturates
    bits = values.to(dtype).view(torch.int8 if dtype.itemsize == 1 else torch.int16)
    return interpreter.TensorHandle(bits.numpy().view(f"uint{8 * dtype.itemsize}"), kind)


def _cast(original: Callable[..., Any], builder: Any, value: Any, kind: Any) -> Any:
    if kind.scalar.name in _HELD_AS_BITS:
        return _narrow(_widen(value).data, kind.scalar)
    return original(builder, _widen(value), kind)


def _cast_rounded(original: Callable[..., Any], builder: Any, value: Any, kind: Any, rounding: Any) -> Any:
    mended = value.dtype.scalar.name in _HELD_AS_BITS or kind.scalar.name in _HELD_AS_BITS
    if mended and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
        return builder.cast_impl(value, kind)
    return original(builder, value, kind, rounding)


def _binary(original: Callable[..., Any], builder: Any, left: Any, right: Any, operation: Any) -> Any:
    if left.dtype.scalar.name not in _HELD_AS_BITS:
        return original(builder, left, right, operation)
    result = operation(_widen(left).data, _widen(right).data)
    return interpreter.TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result, left.dtype.scalar)


def _dot(original: Callable[..., Any], builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    return original(builder, _widen(left), _widen(right), *rest)


def _histogram(original: Callable[..., Any], builder: Any, values: Any, bins: int, mask: Any) -> Any:
    inside = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return original(builder, values, bins, interpreter.TensorHandle(inside, tl.int1))


def _allow_as_index(original: Callable[..., Any], tensor: Any, scope: Any) -> None:
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


_prepared_modules: set[str] = set()


def _launch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _prepared_modules.clear()
    with np.errstate(all="ignore"):  # masked lanes overflow and divide by zero, harmlessly
        return original(*args, **kwargs)


def _call_helper(original: Callable[..., Any], helper: Any, *args: Any, **kwargs: Any) -> Any:
    """Triton patches its language anew for each call of a helper, which is most of a run. Once a launch is enough."""
    if helper.fn.__module__ in _prepared_modules:
        return helper.rewrite()(*args, **kwargs)
    _prepared_modules.add(helper.fn.__module__)
    return original(helper, *args, **kwargs)
