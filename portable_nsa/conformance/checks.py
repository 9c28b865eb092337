"""Comparisons that name the first differing element."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..reference.compare import ATTENTION_TOLERANCE, LSE_TOLERANCE, Mismatch, relative_errors

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def first(wrong: Tensor) -> tuple[int, ...] | None:
    """The index of the first true element."""
    return tuple(wrong.nonzero()[0].tolist()) if wrong.any() else None


def equal(what: str, got: Tensor, expected: Any) -> None:
    """Equal values. `expected` may be a nested list."""
    expected = torch.as_tensor(expected, device=got.device)
    _same_shape(what, got, expected)
    _report(what, got != expected, got, expected)


def same_bits(what: str, got: Tensor, expected: Tensor) -> None:
    _same_shape(what, got, expected)
    if got.dtype != expected.dtype:
        raise Mismatch(f"{what}: got {got.dtype}, expected {expected.dtype}")
    bits = _BITS[got.element_size()]
    _report(what, got.view(bits) != expected.view(bits), got, expected)


def attention(got: Tensor, expected: Tensor, tolerance: float = ATTENTION_TOLERANCE) -> None:
    """Each token is within the tolerance, so one whose output should be zero must be exactly that."""
    _same_shape("out", got, expected)
    errors = relative_errors(got, expected.double())
    if (token := first(~(errors <= tolerance))) is None:
        return
    typical = tolerance * expected[token].norm() / expected[token].numel() ** 0.5
    at = token + (first(~((got[token].double() - expected[token]).abs() <= typical)) or (0, 0))
    error = errors[token].item()
    raise Mismatch(
        f"out{list(at)}: got {got[at].item():.6g}, expected {expected[at].item():.6g}; token {token[0]} has a "
        f"relative L2 error of {error:.3g}, and the limit is {tolerance}"
    )


def lse(got: Tensor, expected: Tensor) -> None:
    _same_shape("lse", got, expected)
    _report("lse", ~((got == expected) | ((got - expected).abs() <= LSE_TOLERANCE)), got, expected)


def picks_form(picks: Tensor, rows: int, width: int, *, ascending: bool = False) -> None:
    """int32 [rows, width], each row distinct positions and then -1."""
    if picks.dtype != torch.int32 or picks.shape != (rows, width):
        raise Mismatch(f"picks: got {picks.dtype} {list(picks.shape)}, expected torch.int32 {[rows, width]}")
    valid = picks >= 0
    if at := first((picks < -1) | (valid & (valid.cumsum(1) <= torch.arange(width, device=picks.device)))):
        raise Mismatch(f"picks{list(at)}: got {picks[at].item()}, expected positions first and then only -1")
    ordered = in_order(picks)
    if at := first((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)):
        raise Mismatch(f"picks[{at[0]}]: position {ordered[at].item()} was picked twice")
    if ascending:
        equal("picks, which must ascend", picks, ordered)


def in_order(picks: Tensor) -> Tensor:
    """Each row's positions ascending, then -1."""
    last = 1 << 40
    ordered = picks.long().masked_fill(picks < 0, last).sort(1).values
    return ordered.masked_fill(ordered == last, -1)


def same_picks(picks: Tensor, expected: Any) -> None:
    """The same set in each row. `expected` ascends, then holds -1."""
    expected = torch.as_tensor(expected, device=picks.device)
    picks_form(picks, *expected.shape)
    equal("sorted picks", in_order(picks), expected)


@contextlib.contextmanager
def raises(kind: type[Exception], pattern: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        if isinstance(error, kind) and re.search(pattern, str(error)):
            return
        raise Mismatch(f"got {error!r}, expected a {kind.__name__} about '{pattern}'") from error
    raise Mismatch(f"got no error, expected a {kind.__name__} about '{pattern}'")


def _same_shape(what: str, got: Tensor, expected: Tensor) -> None:
    if got.shape != expected.shape:
        raise Mismatch(f"{what}: got shape {list(got.shape)}, expected {list(expected.shape)}")


def _report(what: str, wrong: Tensor, got: Tensor, expected: Tensor) -> None:
    if (at := first(wrong)) is not None:
        raise Mismatch(
            f"{what}{list(at)}: got {got[at].item()}, expected {expected[at].item()} "
            f"({int(wrong.sum())} of {wrong.numel()} differ)"
        )
