"""What the public objects need under `torch.compile`, where an operator takes only tensors and numbers."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..errors import InputError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[int, "Owner"] = weakref.WeakValueDictionary()


class Owner:
    """Its handle is a tensor, since Dynamo would compile again for each value of an int and for each object."""

    def _take_handle(self) -> None:
        number = next(_numbers)
        _owners[number] = self
        # Dynamo guards on whether a tensor was made in inference mode, and Inductor may move a 0-D one to the GPU.
        with torch.inference_mode(False):
            self._handle = torch.full((1,), number, dtype=torch.int64, device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_handle()  # the copied one leads to the original


def owner(name: str, handle: Tensor) -> Any:
    if (found := _owners.get(int(handle))) is None:
        raise InputError(f"{name}: it was freed before the compiled graph ran. Keep a reference to it")
    return found


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, which as a decorator would spend seconds on importing Dynamo."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
