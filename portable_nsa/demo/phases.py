"""The job's three phases, each timed and audited."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..ops import Problem
from ..runtime import dispatch
from .audit import Audit
from .extended import ExtendedAudit, ExtendedServer
from .model import Drafter
from .server import Server

_DECODE_STEPS = 4
_MOST_AUDITED_CHUNKS = 8

Phase = dict[str, Any]


def serve(server: Server, chunk_size: int, drafter: Drafter) -> Iterator[Phase]:
    yield _prefill(server, chunk_size)
    yield _generate("decode", server, Drafter(1, False, server.attn.device), range(_DECODE_STEPS))
    yield _generate("verify", server, drafter, itertools.count())


def _audit(server: Server) -> Audit:
    return (ExtendedAudit if isinstance(server, ExtendedServer) else Audit)(server)


def _prefill(server: Server, size: int) -> Phase:
    step, chunks, audit = server.prefiller(size), list(server.chunks(size)), _audit(server)
    seconds: list[float] = []
    for number, chunk in enumerate(chunks):
        with _timed(server, seconds.append):
            result = step(chunk)
        if number % -(-len(chunks) // _MOST_AUDITED_CHUNKS) == 0:
            audit.prefill(chunk, result)
    return _phase("prefill", server, audit, seconds, sum(server.prompts) - len(server.prompts))


def _generate(name: str, server: Server, drafter: Drafter, steps: Iterable[int]) -> Phase:
    step, audit, tokens, turns = server.verifier(drafter), _audit(server), 0, 0
    seconds: list[float] = []
    for number in steps:
        if not (live := int((server.budgets > 0).sum())):
            break
        with _timed(server, seconds.append):
            result = step()
        audit.verify(number, drafter, result)
        tokens, turns = tokens + int(result.counts.sum()), turns + live
    phase = _phase(name, server, audit, seconds, tokens)
    problem = Problem(server.attn._setting.problem.target, dtype=torch.float32)
    phase["kernels"]["accept"] = dispatch.choose("accept", server.attn._setting.choices, problem)[0]
    return phase | {"graph": server.attn.device.type == "cuda", "tokens_per_step": tokens / turns if turns else None}


def _phase(name: str, server: Server, audit: Audit, seconds: list[float], tokens: int) -> Phase:
    for plan in server.plans:
        plan.check()
    audit.cache()
    attn = server.attn
    problems = attn._problems(server.plans[-1], server.cache).items()
    return {
        "name": name,
        "kernels": {
            operation: dispatch.choose(operation, attn._setting.choices, problem)[0] for operation, problem in problems
        },
        "graph": False,
        "steps": len(seconds),
        "tokens": tokens,
        "tokens_per_step": None,
        "seconds": sum(seconds),
        "median_step_ms": statistics.median_low(seconds) * 1e3 if seconds else None,
        "checked_tokens": audit.tokens,
        "select_error": audit.select_error,
        "attend_error": audit.attend_error,
    }


@contextlib.contextmanager
def _timed(server: Server, record: Callable[[float], None]) -> Iterator[None]:
    wait = torch.cuda.synchronize if server.attn.device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    yield
    wait()
    record(time.perf_counter() - start)
