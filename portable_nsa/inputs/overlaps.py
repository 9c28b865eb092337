"""Whether strided tensors share bytes. The answer is exact, so views that only interleave are let through."""

import collections

from torch import Tensor


def share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def between(first: Tensor, second: Tensor) -> bool:
    if not share_storage(first, second) or not first.numel() or not second.numel():
        return False
    # Counting `second` from its last byte down, the two meet if steps along both add up to the distance between them.
    steps = _steps(first) + _steps(second)
    last_of_second = second.data_ptr() + sum(stride * count for stride, count in _steps(second).items())
    return _can_sum(last_of_second - first.data_ptr(), sorted(steps.items()))


def with_itself(tensor: Tensor) -> bool:
    """Two indices of one element first differ along some dimension, and the dimensions after it make up for that."""
    dims = sorted((stride, size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    for number, (stride, count) in enumerate(dims if tensor.numel() else ()):
        either_way = [(inner, 2 * steps) for inner, steps in dims[:number]]
        reach = sum(inner * steps for inner, steps in dims[:number])
        if not stride or _can_sum(reach - stride, [*either_way, (stride, count - 1)]):
            return True
    return False


def _steps(tensor: Tensor) -> collections.Counter[int]:
    """For each stride in bytes, how many times it can be taken."""
    steps = collections.Counter({1: tensor.itemsize - 1})
    for stride, size in zip(tensor.stride(), tensor.shape, strict=True):
        if stride:
            steps[stride * tensor.itemsize] += size - 1
    return steps


def _can_sum(total: int, steps: list[tuple[int, int]]) -> bool:
    """Whether some count of each stride, from 0 to its limit, adds up to `total`. Strides ascend."""
    if not steps or total < 0:
        return total == 0
    *inner, (stride, most) = steps
    reach = sum(each * count for each, count in inner)
    counts = range(max(0, -((reach - total) // stride)), min(most, total // stride) + 1)
    return any(_can_sum(total - count * stride, inner) for count in counts)
