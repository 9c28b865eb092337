"""Stops the engine for a fault that the device has found. Nothing here waits for the device or launches on it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import portable_nsa as nsa

from .. import plugins

_REQUEST_IDS: dict[int, str] = {}  # by row. A process has one table, which the draft model shares


def check(attn: nsa.SparseAttention | None = None) -> None:
    with naming_the_request():
        plugins.raise_faults(attn)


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
    check()
    original(*args, **kwargs)
