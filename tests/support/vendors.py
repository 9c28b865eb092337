"""Stand-ins for the vendor libraries on a CPU. Each keeps its library's conventions, and refuses what it would misread.

FlashMLA, DeepGEMM and FlashInfer's top-k are in LIBRARIES. For TensorRT-LLM and aiter, this module is the library.
"""

import types

import torch

FP8 = torch.float8_e4m3fn


def _attend_valid(q, rows, valid, scale):
    """An empty row has an lse of +inf."""
    logits = (q.double() @ rows.double().T * scale).masked_fill(~valid, -torch.inf)
    if not valid.any():
        return q.new_zeros(len(q), 512), torch.full((len(q),), torch.inf)
    return (logits.softmax(1) @ rows[:, :512].double().masked_fill(~valid[:, None], 0)).to(q.dtype), logits.logsumexp(1)


def _attend_all(q, read, indices, scale, tile):
    if q.shape[1] not in (64, 128):
        raise RuntimeError(f"Unsupported h_q: {q.shape[1]}")
    assert q.dtype == torch.bfloat16 and q.shape[2:] == (576,) and q.stride(2) == 1
    assert indices.dtype == torch.int32 and indices.shape[:2] == (len(q), 1) and indices.shape[2] % tile == 0
    assert (indices >= -1).all()
    rows = (
        _attend_valid(a, read(own.clamp(min=0)), own >= 0, scale)
        for a, own in zip(q, indices[:, 0].long(), strict=True)
    )
    out, lse = map(torch.stack, zip(*rows, strict=True))
    return out, lse.float()


def flash_mla_with_kvcache(
    q, pages, table, lengths, width, schedule, softmax_scale, is_fp8_kvcache, indices, attn_sink=None, use_legacy=False
):
    assert use_legacy and pages.shape[2:] == (1, 656) and pages.stride(1) == 656 and pages.stride(0) % 16 == 0

    def read(slots):
        rows = pages[slots // pages.shape[1], slots % pages.shape[1], 0]
        scales = rows[:, 512:528].view(torch.float32).repeat_interleave(128, 1)
        return torch.cat([rows[:, :512].view(torch.float8_e4m3fn).float() * scales, rows[:, 528:].view(q.dtype)], 1)

    out, lse = _attend_all(q[:, 0], read, indices, softmax_scale, 64)
    return out[:, None], lse[:, :, None]


def flash_mla_sparse_fwd(q, rows, indices, scale, use_legacy=False):
    assert use_legacy and rows.dtype == torch.bfloat16 and rows.stride(0) % 8 == 0
    out, lse = _attend_all(q, lambda slots: rows[slots, 0], indices, scale, 128)
    return out, None, lse


def fp8_fp4_paged_mqa_logits(q, cache, weights, lengths, table, schedule, width):
    q = q[0]
    if q.shape[1] not in (1, 2):
        raise RuntimeError("Assertion error: next_n == 1 or next_n == 2")
    if q.shape[2] not in (32, 64):
        raise RuntimeError("Assertion error: num_heads == 32 or num_heads == 64")
    assert q.shape[3:] == (128,) and q.is_contiguous() and weights.is_contiguous()
    q, table, lengths = q.flatten(0, 1)[:, None], table.repeat_interleave(q.shape[1], 0), lengths.view(-1, 1)
    assert cache.shape[1:] == (64, 1, 132) and cache.stride(1) == 132 and table.dtype == lengths.dtype == torch.int32
    scores = torch.empty(len(q), width)
    for token, (length,) in enumerate(lengths.tolist()):
        numbers = table[token, : -(-length // 64)].long()
        assert length > 0 and (numbers >= 0).all()
        pages = cache[numbers].flatten(1)
        keys = pages[:, :8192].view(torch.float8_e4m3fn).float().view(-1, 128)
        sums = weights[token].double() @ (q[token, 0].double() @ keys.double().T).relu()
        scores[token, : len(keys)] = sums * pages[:, 8192:].view(torch.float32).flatten()
    return scores


def top_k_ragged_transform(scores, offsets, lengths, k, deterministic, tie_break, dsa_graph_safe):
    """It orders bits: NaN is the highest score, and -0.0 is below 0.0."""
    assert scores.is_contiguous() and k <= 2048 and deterministic and tie_break == 1
    picks = torch.full((len(scores), k), -1, dtype=torch.int32)
    for row, length in enumerate(lengths.tolist()):
        assert 0 <= length <= scores.shape[1]
        bits = scores[row, :length].view(torch.int32)
        best = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).sort(descending=True, stable=True).indices[:k]
        picks[row, : len(best)] = best.sort().values + offsets[row]
    return picks


LIBRARIES = {
    "flash_mla": types.SimpleNamespace(
        has_legacy=lambda: True,
        get_mla_metadata=lambda: (object(), None),
        flash_mla_with_kvcache=flash_mla_with_kvcache,
        flash_mla_sparse_fwd=flash_mla_sparse_fwd,
    ),
    "deep_gemm": types.SimpleNamespace(
        get_num_sms=lambda: 2,
        get_paged_mqa_logits_metadata=lambda *_: None,
        fp8_fp4_paged_mqa_logits=fp8_fp4_paged_mqa_logits,
    ),
    "flashinfer": types.SimpleNamespace(
        top_k_ragged_transform=top_k_ragged_transform,
        topk=types.SimpleNamespace(gen_topk_module=lambda: types.SimpleNamespace(is_aot=True)),
    ),
}


def attend_rows(q, rows, scale):
    """With fp8 inputs, the probabilities are fp8 too."""
    assert len(rows) and q.dtype == rows.dtype
    logits = q.float() @ rows.float().T * scale
    weights = (logits - logits.amax(1, keepdim=True)).exp() * 448
    return weights.to(q.dtype).float() @ rows[:, :512].float() / weights.sum(1, keepdim=True)


def _pick(rows, slots):
    assert slots.dtype == torch.int32 and (slots >= 0).all()
    return rows.view(torch.uint8).flatten(0, -2)[slots.long()].view(rows.dtype)


def trtllm_batch_decode_with_kv_cache_mla(
    query,
    kv_cache,
    workspace_buffer,
    qk_nope_head_dim,
    kv_lora_rank,
    qk_rope_head_dim,
    block_tables,
    seq_lens,
    max_seq_len,
    sparse_mla_top_k=0,
    out=None,
    bmm1_scale=1.0,
    backend="auto",
    multi_ctas_kv_counter_buffer=None,
):
    tokens, one, heads, _ = query.shape
    assert backend == "trtllm-gen" and one == 1 and (kv_lora_rank, qk_rope_head_dim) == (512, 64)
    assert not 64 < heads < 128 and kv_cache.shape[-2] in (32, 64) and query.is_contiguous() and out.is_contiguous()
    assert block_tables.shape == (tokens, 1, sparse_mla_top_k) and sparse_mla_top_k % 4 == 0
    assert seq_lens.dtype == torch.int32 and seq_lens.max() <= max_seq_len and out.dtype == torch.bfloat16
    assert len(multi_ctas_kv_counter_buffer) >= 4 * tokens * heads and not multi_ctas_kv_counter_buffer.any()
    for token, length in enumerate(seq_lens.tolist()):
        assert (block_tables[token, 0, length:] == -1).all()
        out[token, 0] = attend_rows(query[token, 0], _pick(kv_cache, block_tables[token, 0, :length]), bmm1_scale)


def mla_decode_fwd(
    q,
    kv_buffer,
    o,
    qo_indptr,
    kv_indptr,
    kv_indices,
    kv_last_page_lens,
    max_seqlen_q,
    sm_scale=576**-0.5,
    num_kv_splits=None,
    num_kv_splits_indptr=None,
    q_scale=None,
    kv_scale=None,
):
    assert q.shape[1] in (16, 128) and kv_buffer.shape[1:] == (1, 1, 576) and q.is_contiguous() and o.is_contiguous()
    assert max_seqlen_q == 1 and qo_indptr.tolist() == list(range(len(q) + 1)) and (kv_last_page_lens == 1).all()
    assert torch.equal(num_kv_splits_indptr, qo_indptr * num_kv_splits) and 1 <= num_kv_splits < 16
    assert q.dtype != FP8 or (kv_indptr.diff() > (num_kv_splits - 1) * (128 if q.shape[1] == 16 else 32)).all()
    assert {offsets.dtype for offsets in (qo_indptr, kv_indptr, num_kv_splits_indptr)} == {torch.int32}
    scale = sm_scale if q.dtype == torch.bfloat16 else sm_scale * q_scale.item() * kv_scale.item()
    for token in range(len(q)):
        o[token] = attend_rows(q[token], _pick(kv_buffer, kv_indices[kv_indptr[token] : kv_indptr[token + 1]]), scale)


def top_k_per_row_decode(logits, next_n, seqLens, indices, numRows, stride0, stride1, k=2048, stable=False):
    """It orders bits: NaN is the highest score, and -0.0 is below 0.0."""
    assert next_n == 1 and (numRows, k) == indices.shape and (stride0, stride1) == logits.stride() and stable
    indices.fill_(-1)
    for row, length in enumerate(seqLens.tolist()):
        bits = logits[row, :length].view(torch.int32)
        order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).argsort(descending=True, stable=True)
        indices[row, : min(k, length)] = order[:k].sort().values


def score_keys(q, keys, scales, weights):
    assert q.dtype == FP8 and len(q) in (32, 64) and weights.dtype == torch.float32
    return (weights.double() @ (q.double() @ keys.view(FP8).double().T).relu()) * scales


def deepgemm_fp8_paged_mqa_logits(
    q,
    cache,
    weights,
    out,
    lengths,
    table,
    max_model_len,
    Preshuffle=False,
    KVBlockSize=1,
    ChunkK=256,
    TotalCuCount=None,
):
    assert cache.shape[1:] == (KVBlockSize, 1, 132) and (KVBlockSize % 16 == 0 if Preshuffle else KVBlockSize == 1)
    assert q.shape[1] == 1 and table.is_contiguous() and out.shape == (len(q), max_model_len)
    for token, length in enumerate(lengths.tolist()):
        pages = _pick(cache.flatten(1), table[token, : -(-length // KVBlockSize)])
        keys, scales = pages.split([KVBlockSize * 128, KVBlockSize * 4], 1)
        keys = keys.unflatten(1, (-1, 8, 16, 16)).transpose(2, 3) if Preshuffle else keys
        scales = scales.view(torch.float32).flatten()
        out[token, :length] = score_keys(q[token, 0], keys.reshape(-1, 128), scales, weights[token])[:length]


def fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    assert KV.dtype == FP8 and cu_starts.dtype == cu_ends.dtype == torch.int32 and cu_ends.max() <= len(KV)
    logits = torch.empty(len(Q), len(KV))
    for token, own in enumerate(map(slice, cu_starts.tolist(), cu_ends.tolist())):
        logits[token, own] = score_keys(Q[token], KV[own], kv_scales[own], weights[token])
    return logits
