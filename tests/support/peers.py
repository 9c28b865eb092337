"""The benchmark's peers in plain torch, as they are on Hopper.

Each has the real one's signature, asserts what that asserts, and knows only the bytes that it is given.
"""

import contextlib
import functools
from types import SimpleNamespace

import torch

UNITS = 132
FP8 = torch.float8_e4m3fn


def installed():
    return {
        "deepgemm": deep_gemm((1, 2)),
        "vllm": deep_gemm((1, 2, 4)),
        "sglang": SimpleNamespace(
            __package__="sglang_ops",
            plan_topk_v2=lambda lengths: lengths.clone(),
            topk_transform_paged_v2=paged_topk,
            topk_transform_kpool_v2=pooled_topk,
        ),
        "flashmla": SimpleNamespace(
            get_mla_metadata=lambda: (SimpleNamespace(), None),
            flash_mla_with_kvcache=flashmla_decode,
            flash_mla_sparse_fwd=flashmla_prefill,
        ),
        "flashinfer": SimpleNamespace(
            top_k_page_table_transform=flashinfer_topk,
            mla=SimpleNamespace(
                BatchMLAPagedAttentionWrapper=PagedAttention,
                get_sparse_mla_sm90_workspace_size_bytes=lambda requests, tokens: 8224 * requests * tokens,
                sparse_mla_decode_sm90=flashinfer_decode,
            ),
        ),
        "fa3": SimpleNamespace(flash_attn_with_kvcache=fa3_decode, flash_attn_varlen_func=fa3_dense),
        "cudnn": SimpleNamespace(sdpa_kernel=contextlib.nullcontext, SDPBackend=SimpleNamespace(CUDNN_ATTENTION=3)),
    }


def integers(*tensors):
    return all(each.dtype == torch.int32 and each.is_contiguous() for each in tensors)


def logits(q, keys, weights, lengths):
    """What lies past a row's length is not cleaned."""
    assert q.dtype == FP8 and weights.dtype == torch.float32 and weights.shape == q.shape[:2]
    scores = torch.einsum("th,thn->tn", weights, (q.float() @ keys.mT).relu())
    return scores.masked_fill(torch.arange(scores.shape[1]) >= lengths[:, None], 1e30)


def deep_gemm(groups):
    def schedule(lengths, block, units):
        assert lengths.dim() == 2 and block == 64 and integers(lengths)
        return units

    def paged(q, cache, weights, lengths, table, units, width, clean):
        group = q.shape[1]
        assert group in groups and units == UNITS // (2 if group == 4 else 1) and not clean
        assert cache.shape[1:] == (64, 1, 132) and lengths.shape == q.shape[:2] and len(table) == len(q)
        assert integers(lengths, table) and lengths.max() <= width
        codes, scales = cache.flatten(1)[table.long()].split([64 * 128, 64 * 4], -1)
        keys = codes.view(FP8).float().view(len(q), -1, 128) * scales.view(torch.float32).reshape(len(q), -1, 1)
        return logits(q.flatten(0, 1), keys[:, :width].repeat_interleave(group, 0), weights, lengths.flatten())

    def ragged(q, keys, weights, starts, stops, clean):
        assert keys[0].dtype == FP8 and integers(starts, stops) and not starts.any() and stops.max() <= len(keys[0])
        return logits(q, keys[0].float() * keys[1][:, None], weights, stops)

    return SimpleNamespace(
        get_num_sms=lambda: UNITS,
        get_paged_mqa_logits_metadata=schedule,
        fp8_paged_mqa_logits=paged,
        fp8_mqa_logits=ragged,
    )


def put_slots(out, row, positions, table, size):
    out[row] = -1
    out[row, : len(positions)] = positions if table is None else table[row, positions // size] * size + positions % size


def paged_topk(scores, lengths, table, out, page_size, metadata, *, deterministic=False):
    assert integers(lengths, out) and torch.equal(metadata, lengths) and scores.stride(0) % 4 == 0
    for row, length in enumerate(lengths.tolist()):
        put_slots(out, row, scores[row, :length].topk(min(length, out.shape[1])).indices, table, page_size)


def pooled_topk(scores, lengths, out, pool_size, metadata, *, token_seq_lens=None, page_table=None, page_size=1):
    k, rest = divmod(out.shape[1] - pool_size + 1, pool_size)
    assert not rest and integers(lengths, token_seq_lens) and torch.equal(metadata, lengths)
    for row, length in enumerate(lengths.tolist()):
        groups = scores[row, :length].topk(min(length, k)).indices[:, None] * pool_size + torch.arange(pool_size)
        tail = length * pool_size + torch.arange(token_seq_lens[row] % pool_size)
        put_slots(out, row, torch.cat([groups.flatten(), tail]), page_table, page_size)


def amax_block_keys(scores, lengths):
    best = scores.unflatten(1, (-1, 8)).amax(2)
    return best.scatter_(1, (lengths[:, None].long() - 1) // 8, torch.inf)


def flashinfer_topk(scores, table, lengths, k, dsa_graph_safe=False, *, page_size=1, out=None):
    assert out.shape[1] == k
    paged_topk(scores, lengths, table, out, page_size, lengths)


def attend(q, rows, scale):
    assert q.dtype == torch.bfloat16
    outs = [(a.float() @ b.float().T * scale).softmax(1) @ b[:, :512].float() for a, b in zip(q, rows, strict=True)]
    return torch.stack(outs).bfloat16()


def scaled_rows(cache, slots):
    """512 codes, an fp32 scale for each 128, and any rotary values."""
    rows = cache.flatten(0, 1)[slots[slots >= 0].long()].flatten(1)
    values = rows[:, :512].view(FP8).float() * rows[:, 512:528].view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([values, rows.view(torch.bfloat16)[:, 264:].float()], 1)


def v4_rows(cache, slots):
    """A page has each row's 448 codes and 64 bf16 values, and then each row's 7 exponents and a spare byte."""
    assert cache.shape[2:] == (1, 584) and cache.stride(1) == 584 and cache.stride(0) % 576 == 0
    size, slots = cache.shape[1], slots[slots >= 0].long()
    data, exponents = cache.flatten(1).split([size * 576, size * 8], 1)
    rows, exponents = (part.unflatten(1, (size, -1))[slots // size, slots % size] for part in (data, exponents))
    scales = (exponents[:, :7].float() - 127).exp2().repeat_interleave(64, 1)
    return torch.cat([rows[:, :448].view(FP8).float() * scales, rows[:, 448:].view(torch.bfloat16).float()], 1)


def flashmla_decode(
    *given,
    softmax_scale,
    is_fp8_kvcache,
    indices,
    extra_k_cache=None,
    extra_indices_in_kvcache=None,
    use_legacy=False,
    kv_format=None,
):
    q, cache, _, _, value_width, _ = given
    assert use_legacy and is_fp8_kvcache and value_width == 512 and q.shape[1:3] in ((1, 64), (1, 128))
    layout = {(576, 656): "V32", (512, 584): "V4", (512, 528): kv_format or "V41"}[q.shape[3], cache.shape[3]]
    assert layout != "V41" and (extra_k_cache is None or layout == "V4")
    sources = [(cache, indices)] + [(extra_k_cache, extra_indices_in_kvcache)] * (extra_k_cache is not None)
    assert all(integers(picks) and picks.shape[:2] == q.shape[:2] for _, picks in sources)
    assert layout == "V32" or all(picks.shape[2] % 64 == 0 for _, picks in sources)  # the tests' V32 picks only 32
    read = v4_rows if layout == "V4" else scaled_rows
    rows = [torch.cat([read(each, picks[token, 0]) for each, picks in sources]) for token in range(len(q))]
    return attend(q[:, 0], rows, softmax_scale)[:, None], None


def flashmla_prefill(q, kv, indices, sm_scale, topk_length=None, use_legacy=False):
    assert use_legacy and q.shape[1] in (64, 128) and kv.shape[1:] == (1, q.shape[2]) and kv.dtype == torch.bfloat16
    assert integers(indices) and indices.shape[:2] == (len(q), 1) and (q.shape[2] == 576 or indices.shape[2] % 128 == 0)
    picks = [own[0, : None if topk_length is None else topk_length[token]] for token, own in enumerate(indices)]
    return attend(q, [kv[own[own >= 0].long(), 0] for own in picks], sm_scale), None, None


def flashinfer_decode(query, kv_cache, indices, seq_lens, workspace_buffer, *, sm_scale, backend="auto"):
    assert backend == "specialized" and query.shape[1:] == (1, 8, 576) and query.is_contiguous() and len(query) <= 64
    assert kv_cache.shape[1:] == (64, 656) and kv_cache.is_contiguous() and len(workspace_buffer) >= 8224 * len(query)
    assert integers(indices, seq_lens) and indices.shape[:2] == query.shape[:2] and seq_lens.shape == (len(query),)
    return attend(query[:, 0], [scaled_rows(kv_cache, own[0]) for own in indices], sm_scale)[:, None]


class PagedAttention:
    def __init__(self, workspace, backend):
        assert backend == "fa3"

    def plan(self, q_starts, starts, slots, lengths, heads, latent, rope, page_size, causal, scale, *dtypes):
        assert integers(q_starts, starts, slots, lengths) and page_size == 1 and not causal and slots.min() >= 0
        assert (q_starts.diff() == 1).all() and torch.equal(starts.diff(), lengths)
        self.picks, self.scale = slots.long().split(lengths.tolist()), scale

    def run(self, q_nope, q_rope, nope, rope):
        rows = [torch.cat([nope[own, 0], rope[own, 0]], 1) for own in self.picks]
        return attend(torch.cat([q_nope, q_rope], -1), rows, self.scale)


def fa3_decode(
    q, k_cache, v_cache, *, qv, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, softmax_scale, causal
):
    assert k_cache.shape[1:] == (1, 1, 64) and v_cache.shape[1:] == (1, 1, 512) and q.shape[2] == 64
    assert integers(cache_seqlens, page_table, cu_seqlens_q) and max_seqlen_q == 1 and (cu_seqlens_q.diff() == 1).all()
    picks = [own[:count].long() for own, count in zip(page_table, cache_seqlens, strict=True)]
    assert all(own.min() >= 0 for own in picks)
    rows = [torch.cat([v_cache[own, 0, 0], k_cache[own, 0, 0]], 1) for own in picks]
    return attend(torch.cat([qv, q], -1), rows, softmax_scale)


def fa3_dense(q, k, v, cu_seqlens_q, cu_seqlens_k, *, max_seqlen_q, max_seqlen_k, softmax_scale, causal):
    assert integers(cu_seqlens_q) and cu_seqlens_q.tolist() == cu_seqlens_k.tolist() == [0, max_seqlen_q]
    dense = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal, scale=softmax_scale)
    return dense(*(each.transpose(0, 1).float() for each in (q, k, v))).transpose(0, 1).bfloat16()
