"""aiter and TensorRT-LLM on a CPU, written from their contracts. Each asserts what its library would misread."""

import torch

FP8 = torch.float8_e4m3fn


def _attend(q, rows, scale):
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
        out[token, 0] = _attend(query[token, 0], _pick(kv_cache, block_tables[token, 0, :length]), bmm1_scale)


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
        o[token] = _attend(q[token], _pick(kv_buffer, kv_indices[kv_indptr[token] : kv_indptr[token + 1]]), scale)


def top_k_per_row_decode(logits, next_n, seqLens, indices, numRows, stride0, stride1, k=2048, stable=False):
    """It orders bits: NaN is the highest score, and -0.0 is below 0.0."""
    assert next_n == 1 and (numRows, k) == indices.shape and (stride0, stride1) == logits.stride() and stable
    indices.fill_(-1)
    for row, length in enumerate(seqLens.tolist()):
        bits = logits[row, :length].view(torch.int32)
        order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).argsort(descending=True, stable=True)
        indices[row, : min(k, length)] = order[:k].sort().values


def _scores(q, keys, scales, weights):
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
        out[token, :length] = _scores(q[token, 0], keys.reshape(-1, 128), scales, weights[token])[:length]


def fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits=True):
    assert KV.dtype == FP8 and cu_starts.dtype == cu_ends.dtype == torch.int32 and cu_ends.max() <= len(KV)
    logits = torch.empty(len(Q), len(KV))
    for token, own in enumerate(map(slice, cu_starts.tolist(), cu_ends.tolist())):
        logits[token, own] = _scores(Q[token], KV[own], kv_scales[own], weights[token])
    return logits
