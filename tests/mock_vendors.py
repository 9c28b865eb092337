"""Stand-ins for the vendor libraries on a CPU, with the limits and conventions of their source."""

import types

import torch


def _attend(q, rows, valid, scale):
    """An empty row has an lse of +inf."""
    logits = (q.double() @ rows.double().T * scale).masked_fill(~valid, -torch.inf)
    if not valid.any():
        return q.new_zeros(len(q), 512), torch.full((len(q),), torch.inf)
    return (logits.softmax(1) @ rows[:, :512].double().masked_fill(~valid[:, None], 0)).to(q.dtype), logits.logsumexp(1)


def _attend_all(q, read, indices, scale, tile):
    assert q.dtype == torch.bfloat16 and q.shape[1:] in ((64, 576), (128, 576)) and q.stride(2) == 1
    assert indices.dtype == torch.int32 and indices.shape[:2] == (len(q), 1) and indices.shape[2] % tile == 0
    assert (indices >= -1).all()
    rows = (_attend(a, read(own.clamp(min=0)), own >= 0, scale) for a, own in zip(q, indices[:, 0].long(), strict=True))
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
    assert q.shape[1] in (1, 2) and q.shape[2:] in ((32, 128), (64, 128))
    assert q.is_contiguous() and weights.is_contiguous()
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
