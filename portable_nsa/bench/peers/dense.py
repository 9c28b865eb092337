"""Dense attention, which engines run for a prompt so short that every token picks all that it sees.

It reads each head's own keys and values, and no cache. Expanding them is not timed, nor is absorbing the sparse side's
queries and outputs, which takes as many operations.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...reference import compare
from ..data import WorkloadData, sampled_tokens
from ..timing import time_us
from .libraries import Contest, Modules, Stage


def measure(data: WorkloadData, modules: Modules) -> dict[str, Any] | None:
    """None unless the workload is one such prompt, and a peer has dense attention."""
    workload, offers = data.workload, {name: each for name, each in _OFFERS.items() if name in modules}
    if workload.selects or workload.contexts != (workload.new,) or data.config._extensions() or not offers:
        return None

    @functools.cache
    def inputs() -> list[Tensor]:
        keys, values = workload.head_dims
        return [data.pool.randn(workload.tokens, data.config.heads, width) for width in (keys, keys, values)]

    def prepare(name: str) -> Stage:
        return offers[name](modules[name], *inputs(), data.config.scale)

    def time(run: Stage) -> float:
        _check(run(), *inputs(), scale=data.config.scale)
        return time_us([run], data.device)

    contest = Contest("attend")
    contest.fastest("attend", ((name, functools.partial(prepare, name)) for name in offers), time)
    return contest.result(total=min(contest.times["attend"].values(), default=None))


def _check(out: Tensor, *inputs: Tensor, scale: float) -> None:
    q, k, v = inputs
    for token in sampled_tokens(len(q)):
        shares = (torch.einsum("hd,nhd->hn", q[token].float(), k[: token + 1].float()) * scale).softmax(1)
        expected = torch.einsum("hn,nhd->hd", shares, v[: token + 1].float())
        error = float(compare.relative_errors(out[token][None], expected[None]))
        compare.require(f"output of token {token}", error, compare.ATTENTION_TOLERANCE)


def _cudnn(library: ModuleType, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Stage:
    q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))

    def run() -> Tensor:
        with library.sdpa_kernel(library.SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        return out[0].transpose(0, 1)

    return run


def _fa3(library: ModuleType, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Stage:
    bounds = torch.tensor([0, len(q)], dtype=torch.int32, device=q.device)
    options = {"max_seqlen_q": len(q), "max_seqlen_k": len(q), "softmax_scale": scale, "causal": True}
    return functools.partial(library.flash_attn_varlen_func, q, k, v, bounds, bounds, **options)


_OFFERS: dict[str, Stage] = {"cudnn": _cudnn, "fa3": _fa3}
