"""Stand-ins for the vendor libraries on a CPU. Each keeps its library's conventions, and refuses what it would misread.

FlashMLA, DeepGEMM and FlashInfer are in LIBRARIES. For `flashinfer.mla` and aiter, this module is the library.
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


def _widened(rows):
    scales = rows[:, 512:528].view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([rows[:, :512].view(FP8).float() * scales, rows[:, 528:].view(torch.bfloat16)], 1)


def flash_mla_with_kvcache(
    q, pages, table, lengths, width, schedule, softmax_scale, is_fp8_kvcache, indices, attn_sink=None, use_legacy=False
):
    assert use_legacy and pages.shape[2:] == (1, 656) and pages.stride(1) == 656 and pages.stride(0) % 16 == 0

    def read(slots):
        return _widened(pages[slots // pages.shape[1], slots % pages.shape[1], 0])

    out, lse = _attend_all(q[:, 0], read, indices, softmax_scale, 64)
    return out[:, None], lse[:, :, None]


def flash_mla_sparse_fwd(q, rows, indices, scale, use_legacy=False):
    assert use_legacy and rows.dtype == torch.bfloat16 and rows.stride(0) % 8 == 0
    out, lse = _attend_all(q, lambda slots: rows[slots, 0], indices, scale, 128)
    return out, None, lse


def _score_pages(q, cache, weights, lengths, table, schedule, out):
    """Token t of n scores the positions below `length - n + 1 + t`. A stale schedule would hang the real kernels."""
    groups, size, heads, _ = q.shape
    page = cache.shape[1]
    assert (
        q.shape[3] == 128 and q.is_contiguous() and weights.is_contiguous() and weights.shape == (groups * size, heads)
    )
    assert cache.shape[2:] == (1, 132) and cache.stride(1) == 132 and table.dtype == lengths.dtype == torch.int32
    assert schedule.tolist() == _schedule(lengths).tolist() and 0 < lengths.min() <= lengths.max() <= out.shape[1]
    out.fill_(torch.inf)
    for group, length in enumerate(lengths.tolist()):
        codes, scales = _pick(cache.flatten(1), table[group, : -(-length // page)]).split([page * 128, page * 4], 1)
        for lane, token in enumerate(range(group * size, (group + 1) * size)):
            seen = max(0, length - size + 1 + lane)
            keys = codes.reshape(-1, 128)[:seen], scales.view(torch.float32).flatten()[:seen]
            out[token, :seen] = score_keys(q[group, lane], *keys, weights[token])
    return out


def _schedule(lengths):
    """An entry for each of two multiprocessors and one more, which follow from every length."""
    return (lengths * torch.arange(1, len(lengths) + 1)).sum().int().repeat(3, 2)


def deep_gemm(most_drafts=2, pages=(64,)):
    """Hopper's, by default."""

    def paged(q, cache, weights, lengths, table, schedule, width):
        if q[0].shape[1] > most_drafts:
            raise RuntimeError("Assertion error: next_n == 1 or next_n == 2")
        if q[0].shape[2] not in (32, 64):
            raise RuntimeError("Assertion error: num_heads == 32 or num_heads == 64")
        assert cache.shape[1] in pages and lengths.shape == q[0].shape[:2] and lengths.is_contiguous()
        return _score_pages(q[0], cache, weights, lengths[:, -1], table, schedule, torch.empty(len(weights), width))

    def ragged(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k):
        assert not clean_logits and q[0].is_contiguous() and cu_seq_len_k_start.dtype == torch.int32
        scores = torch.full((len(weights), max_seqlen_k), torch.inf)
        for token, (start, stop) in enumerate(zip(cu_seq_len_k_start.tolist(), cu_seq_len_k_end.tolist(), strict=True)):
            assert 0 <= start < stop <= len(kv[0])
            scores[token, : stop - start] = score_keys(
                q[0][token], kv[0][start:stop], kv[1][start:stop], weights[token]
            )
        return scores

    return types.SimpleNamespace(
        get_num_sms=lambda: 2,
        get_paged_mqa_logits_metadata=lambda lengths, page, units: _schedule(lengths[:, -1]),
        fp8_fp4_paged_mqa_logits=paged,
        fp8_fp4_mqa_logits=ragged,
    )


def fp8_paged_mqa_logits(q, kv_fused, weights, block_tables, seq_lens, max_seq_len, *, schedule_meta, out):
    assert kv_fused.shape[1] in (32, 64, 128) and q.shape[1] * q.shape[2] <= 256 and out.shape[1] % 256 == 0
    return _score_pages(q, kv_fused, weights, seq_lens, block_tables, schedule_meta, out[:, :max_seq_len])


def compute_paged_mqa_logits_schedule(seq_lens, *, next_n):
    return _schedule(seq_lens)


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
    "deep_gemm": deep_gemm(),
    "flashinfer": types.SimpleNamespace(
        top_k_ragged_transform=top_k_ragged_transform,
        fp8_paged_mqa_logits=fp8_paged_mqa_logits,
        compute_paged_mqa_logits_schedule=compute_paged_mqa_logits_schedule,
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
    kv_scale_format="auto",
):
    tokens, one, heads, _ = query.shape
    if backend == "sparse":
        assert multi_ctas_kv_counter_buffer is None and kv_scale_format in ("pow2_fp32", "arbitrary_fp32")
        assert heads in (8, 16, 32, 64, 128) and block_tables.shape == (tokens, 1, 2048) == (
            tokens,
            1,
            sparse_mla_top_k,
        )
        assert kv_cache.shape[1:] == (64, 656) and query.dtype == out.dtype == torch.bfloat16 and out.is_contiguous()
        assert tokens > 64 or len(workspace_buffer) >= tokens * heads * 32 * (2 * 512 + 4)
        for token, length in enumerate(seq_lens.tolist()):
            rows = _widened(_pick(kv_cache, block_tables[token, 0, :length]))
            assert kv_scale_format == "arbitrary_fp32" or rows.allclose(rows.bfloat16().float(), 0, 0, True)
            # It rounds the latent part to fp8, under scales that are powers of two, and leaves the rotary part.
            q = torch.cat([query[token, 0, :, :512].to(FP8).float(), query[token, 0, :, 512:].float()], 1)
            out[token, 0] = attend_rows(q, rows, bmm1_scale)
        return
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


def sparse_mla_fwd(q, kv_buffer, kv_indptr, kv_indices, softmax_scale, *, kv_scale, has_invalid, out, return_lse):
    """Only the lse of a token without picks is documented, so its output is junk here."""
    assert q.dtype == out.dtype == torch.bfloat16 and kv_indptr.shape == (len(q) + 1,) and kv_indices.dim() == 1
    assert has_invalid and return_lse and kv_buffer.dim() == 3 and (kv_scale is None) == (kv_buffer.dtype != FP8)
    lse = torch.empty(q.shape[:2])
    for token in range(len(q)):
        slots = kv_indices[kv_indptr[token] : kv_indptr[token + 1]]
        rows = _pick(kv_buffer, slots[slots != -1])
        rows = _widened(rows) if rows.shape[1] == 656 else rows.float() * (1 if kv_scale is None else kv_scale)
        logits = q[token].float() @ rows.bfloat16().float().T * softmax_scale
        out[token], lse[token] = logits.softmax(1) @ rows[:, :512] if len(rows) else torch.nan, logits.logsumexp(1)
    return out, lse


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
