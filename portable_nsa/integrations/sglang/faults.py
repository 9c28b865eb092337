"""Stops the engine for a fault that the device has found. Nothing here waits for the device or launches on it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import portable_nsa as nsa

# Any plan of a SparseAttention raises the faults of all its plans.
_PLANS: weakref.WeakKeyDictionary[nsa.SparseAttention, nsa.Plan] = weakref.WeakKeyDictionary()
_REQUEST_IDS: dict[int, str] = {}  # by row. A process has one table, which the draft model shares


def watch(attn: nsa.SparseAttention, plan: nsa.Plan) -> None:
    _PLANS[attn] = plan


def check(attn: nsa.SparseAttention) -> None:
    if attn in _PLANS:
        with naming_the_request():
            _PLANS[attn].check(wait=False)


@contextlib.contextmanager
def naming_the_request() -> Iterator[None]:
    try:
        yield
    except nsa.InputError as error:
        if error.row is not None:
            holder = f", last given to rid {_REQUEST_IDS[error.row]}" if error.row in _REQUEST_IDS else ""
            error.args = (f"portable_nsa: a fault in req_pool_idx {error.row}{holder}: {error}",)
        raise


def allocate_rows(original: Callable[..., list[int] | None], pool: Any, reqs: Sequence[Any]) -> list[int] | None:
    """Wraps the pool's `alloc`, the one place where the host has both a request's id and its row."""
    rows = original(pool, reqs)
    if rows is not None:
        _REQUEST_IDS.update(zip(rows, (request.rid for request in reqs), strict=True))
    return rows


def stream_output(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """The host has the step's tokens by now, so it has the step's faults too. No further step may follow."""
    for attn in list(_PLANS):
        check(attn)
    original(*args, **kwargs)
