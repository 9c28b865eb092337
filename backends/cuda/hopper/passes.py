"""Runs all passes of an eager `select` at the host's cost of two launches, however many passes there are.

A CUDA graph holds the passes. Its kernels read their parameters from a mailbox on the device, which one small launch
fills before each replay. So a graph depends on no tensor, and serves every layer and plan that has as many passes.
"""

import functools
import threading
from collections.abc import Callable

import torch

from ....cache import Cache
from ....contract.tokens import Tokens
from ....devices.target import Target
from ....ops import Problem, Relaunch, ScoreCall, address
from ....tables.shape import Shape
from ....tables.table import Launch
from ..common import maxima
from ..common.relay import RELAYED_PASS
from ..common.topk import TOPK, Topk
from ..jit.driver import Graph, current_stream
from ..jit.program import Grid, Source, build_failures
from ..jit.structs import Struct
from . import score
from .score import SCORE

_MAILBOX_BYTES = SCORE.params.size + TOPK.params.size
_MOST_PASSES = 1024  # bounds the driver's memory for a graph
_POST_PARAMS = Struct("Params", f"u64* mailbox; u64 words[{_MAILBOX_BYTES // 8}];")
_pack_post = _POST_PARAMS.packer("mailbox", "words")
POST = Source(__package__, "post", (_POST_PARAMS,))


def objections(launches: Callable[[Shape], Launch], problem: Problem) -> list[str]:
    """Those of scoring, and of the launch that comes before it."""
    assert problem.plan
    if (reasons := score.objections(launches, problem)) or problem.plan.schedule.passes == 1:
        return reasons
    return build_failures(POST.variant(problem.target.arch))


def select(target: Target, launches: Callable[[Shape], Launch], topk: Topk, call: ScoreCall) -> Relaunch:
    passes, device = call.passes, call.cache.device.index
    plan, packed = call.tokens.limits, call.packed(call.out, 0)  # packed scores have no sizes to read
    picking, k = topk.grid(packed), call.out.shape[1]
    kept = maxima.of(plan, k) if picking.kernel.constants["MAXIMA"] else maxima.NONE
    scoring, pack_score = score.prepare(target, launches, call, kept)
    pack_topk = topk.packer(packed, last_reader=True, kept=kept)

    def launch(tokens: Tokens, cache: Cache, queries: int, weights: int, out: int) -> None:
        scratch = score.new_scratch(tokens, kept)
        topk_params = pack_topk(tokens, scratch.data_ptr(), tokens.visible.data_ptr(), out)
        if plan.capacity <= k:  # every token picks all that it sees
            picking.kernel.launch(device, picking.blocks, TOPK.pack_pass(topk_params, -1), picking.cluster)
            return
        score_params = pack_score(tokens, address(cache.index_pages), queries, weights, scratch.data_ptr())
        # A caller's graph costs the host nothing, and could be replayed beside the mailbox's stream.
        if not 1 < passes <= _MOST_PASSES or torch.cuda.is_current_stream_capturing():
            for index in range(passes):
                scoring.kernel.launch(device, scoring.blocks, SCORE.pack_pass(score_params, index))
                picking.kernel.launch(device, picking.blocks, TOPK.pack_pass(topk_params, index), picking.cluster)
            return
        stream = current_stream(device)
        graph, mailbox = _relay(scoring, picking, passes, device, stream, threading.get_ident())
        POST.variant(target.arch).launch(device, 1, _pack_post(mailbox.data_ptr(), score_params + topk_params))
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
    for source, (kernel, blocks, cluster), offset in ((SCORE, scoring, 0), (TOPK, picking, SCORE.params.size)):
        kernel.load(device)  # an eager call is also the warm-up for a capture
        stages.append((source.relayed(kernel).load(device), blocks, cluster, mailbox.data_ptr() + offset))
    launches = (
        (function, blocks, cluster, RELAYED_PASS.pack(params=address, index=index))
        for index in range(passes)
        for function, blocks, cluster, address in stages
    )
    return Graph(device, launches), mailbox
