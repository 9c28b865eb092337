"""Compiles and loads, before the first request, the kernels of the steps that no graph's capture runs."""

from collections.abc import Iterator

import torch
from torch import Tensor

import portable_nsa as nsa

_LARGEST_GROUP = 8  # of a request's tokens that a kernel scores together


def warm(
    attn: nsa.SparseAttention,
    keys: nsa.Cache,
    rows: nsa.Cache,
    table: Tensor,
    dtype: torch.dtype,
    most_requests: int,
    most_tokens: int,
) -> None:
    """Takes steps of padding through a layer. Each step has a plan of its own size, which decides its kernels."""
    config = attn.config
    q = table.new_zeros(most_tokens, config.heads, config.latent_dim + config.rope_dim, dtype=dtype)
    index_q = q.new_zeros(most_tokens, config.index_heads, config.index_dim)
    weights, zeros = index_q[..., 0].float(), table.new_zeros(most_requests)
    for requests, tokens in _sizes(most_requests, most_tokens):
        none = zeros[:requests]
        plan = attn.plan(
            nsa.Batch.extend(table, none - 1, none, rows=none, page_size=rows.page_size, num_tokens=tokens)
        )
        attn.attend(plan, rows, q[:tokens], attn.select(plan, keys, index_q[:tokens], weights[:tokens]))


def _sizes(most_requests: int, most_tokens: int) -> set[tuple[int, int]]:
    """Requests and tokens: one prompt of any length, and any number of requests with few tokens each or with all."""
    sizes = {(1, tokens) for tokens in _down_from(most_tokens)}
    for requests in _down_from(min(most_requests, most_tokens)):
        sizes |= {
            (requests, min(requests * each, most_tokens)) for each in (*range(1, _LARGEST_GROUP + 2), most_tokens)
        }
    return sizes


def _down_from(size: int) -> Iterator[int]:
    while size:
        yield size
        size = size * 7 // 8  # finer than any kernel's buckets
