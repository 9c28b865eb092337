"""Quantises index queries as the cache's keys were, for any scoring kernel. A program takes ROWS query heads."""

import torch
import triton.language as tl
from torch import Tensor

from ..ops import ScoreCall
from . import fp8
from .launch import blocks, launchable, padded, strided
from .settings import Settings


def quantise_queries(settings: Settings, call: ScoreCall, heads: int | None = None) -> tuple[Tensor, Tensor]:
    """uint8 codes [call.num_tokens, heads, index_dim], and fp32 weights with each query's scale folded in.

    Both are contiguous. Where `heads` exceeds the model's, the extra ones are zero.
    """
    queries, layout, tokens = call.index_q, call.cache.layout, call.num_tokens
    _, real_heads, dim = queries.shape
    heads = heads or real_heads
    codes = torch.empty((tokens, heads, dim), dtype=torch.uint8, device=queries.device)
    weights = torch.empty((tokens, heads), dtype=torch.float32, device=queries.device)
    _quantise[(blocks(tokens * heads, settings.quantise_rows),)](
        strided(queries, 2),
        call.weights,
        *call.weights.stride(),
        codes,
        weights,
        tokens,
        real_heads,
        heads,
        DIM=dim,
        WIDTH=padded(dim),
        HADAMARD=layout.hadamard,
        FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
        ROWS=settings.quantise_rows,
        num_warps=settings.quantise_warps,
        **settings.pdl,
    )
    return codes, weights


@launchable("codes_out")
def _quantise(
    queries: tl.tuple,
    weights: tl.tensor,
    weight_token_stride: tl.int64,
    weight_head_stride: tl.int64,
    codes_out: tl.tensor,
    weights_out: tl.tensor,
    tokens: tl.int32,
    real_heads: tl.int32,
    heads: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HADAMARD: tl.constexpr,
    FNUZ: tl.constexpr,
    ROWS: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    if PDL_WAIT is not None:
        PDL_WAIT()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = (row // heads).to(tl.int64), (row % heads).to(tl.int64)
    dims = tl.arange(0, WIDTH)[None, :]
    real = (token < tokens) & (head < real_heads)
    starts = queries[0] + token * queries[1] + head * queries[2]
    values = tl.load(starts[:, None] + dims, real[:, None] & (dims < DIM), 0.0)
    weight = tl.load(weights + token * weight_token_stride + head * weight_head_stride, real, 0.0)
    codes, scales = fp8.quantise_index(values, HADAMARD, FNUZ)
    tl.store(codes_out + row.to(tl.int64)[:, None] * DIM + dims, codes, (token < tokens)[:, None] & (dims < DIM))
    tl.store(weights_out + row, weight.to(tl.float32) * scales, token < tokens)
