"""Runs all passes of an eager `select` at the host's cost of two launches, however many passes there are.

A CUDA graph holds the passes. Its kernels read their parameters from a mailbox on the device, which one small launch
fills before each replay. So a graph depends on no tensor, and serves every layer and plan that has as many passes.
"""

import functools
import struct
import threading

import torch

from portable_nsa.arguments import address
from portable_nsa.cache import Cache
from portable_nsa.ops import Problem, Relaunch, ScoreCall
from portable_nsa.tokens import Tokens

from . import score, support, topk
from .driver import Graph, current_stream
from .launch import Grid, Program, program

_MAILBOX_BYTES = score.PARAMS.size + topk.PARAMS.size
_MOST_PASSES = 1024  # bounds the driver's memory for a graph
_POST = struct.Struct(f"q{_MAILBOX_BYTES}s")
_RELAYED_PASS = struct.Struct("2q")


def post() -> Program:
    return program("post", BYTES=_MAILBOX_BYTES)


def objections(problem: Problem) -> list[str]:
    """Those of scoring, and of the launch that comes before it."""
    assert problem.plan
    return score.objections(problem) or (support.compilation(post()) if problem.plan.schedule.passes > 1 else [])


def select(units: int, call: ScoreCall) -> Relaunch:
    passes, device = call.passes, call.cache.device.index
    scoring, pack_score = score.prepare(units, call)
    picking, pack_topk = topk.prepare(units, call.packed(call.out, 0))  # packed scores have no sizes to read

    def launch(tokens: Tokens, cache: Cache, queries: int, weights: int, out: int) -> None:
        scratch = score.new_scratch(tokens)
        score_params = pack_score(tokens, address(cache._index), queries, weights, scratch.data_ptr())
        topk_params = pack_topk(tokens, scratch.data_ptr(), tokens.visible.data_ptr(), out)
        # A caller's graph costs the host nothing, and could be replayed beside the mailbox's stream.
        if not 1 < passes <= _MOST_PASSES or torch.cuda.is_current_stream_capturing():
            for index in range(passes):
                scoring.kernel.launch(device, scoring.blocks, score.PASS.pack(score_params, index))
                picking.kernel.launch(device, picking.blocks, topk.PASS.pack(topk_params, index), picking.cluster)
            return
        stream = current_stream(device)
        graph, mailbox = _relay(scoring, picking, passes, device, stream, threading.get_ident())
        post().launch(device, 1, _POST.pack(mailbox.data_ptr(), score_params + topk_params))
        graph.launch(stream)

    launch(call.tokens, call.cache, call.index_q.data_ptr(), call.weights.data_ptr(), call.out.data_ptr())
    return Relaunch(launch)


@functools.lru_cache(maxsize=256)
def _relay(
    scoring: Grid, picking: Grid, passes: int, device: int, stream: int, thread: int
) -> tuple[Graph, torch.Tensor]:
    """Each stream and thread has its own, so that nothing else can write the mailbox between a post and its replay."""
    mailbox = torch.empty(_MAILBOX_BYTES, dtype=torch.uint8, device=device)
    stages = []
    for (kernel, blocks, cluster), offset in ((scoring, 0), (picking, score.PARAMS.size)):
        kernel.load(device)  # an eager call is also the warm-up for a capture
        stages.append((kernel.relayed.load(device), blocks, cluster, mailbox.data_ptr() + offset))
    launches = (
        (function, blocks, cluster, _RELAYED_PASS.pack(address, index))
        for index in range(passes)
        for function, blocks, cluster, address in stages
    )
    return Graph(device, launches), mailbox
