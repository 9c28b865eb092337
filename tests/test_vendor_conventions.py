"""The conventions that the adapters rely on: those of the real libraries on Hopper, and of their mocks elsewhere."""

import pytest
import torch
from support.vendors import LIBRARIES

import portable_nsa as nsa
from portable_nsa.reference import formats

SCALE = 0.0625


@pytest.fixture
def library(device):
    if device.type == "cpu":
        return LIBRARIES.__getitem__
    if torch.cuda.get_device_capability(device) != (9, 0) or torch.version.hip:
        pytest.skip("needs Hopper")
    return pytest.importorskip


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(device, torch.bfloat16)


def flashmla(library, device, latent_format, heads):
    """Two tokens: one picks 40 rows, and one picks none. Returns the queries, those rows, the output and the lse."""
    cache = nsa.Cache.allocate(nsa.Config(heads, 32, SCALE), 1, latent_format=latent_format, device=device)
    slots, q = torch.arange(64, device=device), normal(device, heads + 8, 576)
    q = q.as_strided((2, heads, 576), (8 * 576, 576, 1))  # the tokens' heads overlap, as the adapter's do
    formats.write_latent(cache, slots, *normal(device, 64, 576).split((512, 64), 1))
    picks = torch.full((2, 1, 128), -1, dtype=torch.int32, device=device)
    picks[0, 0, 1:81:2] = slots[:40]
    if latent_format == "plain":
        out, _, lse = library.flash_mla_sparse_fwd(q, cache.latent.view(64, 1, 576), picks, SCALE, use_legacy=True)
    else:
        out, lse = library.flash_mla_with_kvcache(
            *(q[:, None], cache.latent.unsqueeze(2), None, None, 512, library.get_mla_metadata()[0]),
            softmax_scale=SCALE,
            is_fp8_kvcache=True,
            indices=picks,
            use_legacy=True,
        )
    return q, formats.read_latent(cache, slots[:40]), out.view(2, heads, 512), lse.reshape(2, heads)


@pytest.mark.parametrize("heads", [64, 128])
@pytest.mark.parametrize("latent_format", ["fp8", "plain"])
def test_flashmla_has_a_natural_log_and_marks_an_empty_row_with_infinity(library, device, latent_format, heads):
    q, rows, out, lse = flashmla(library("flash_mla"), device, latent_format, heads)
    torch.testing.assert_close(lse[0], (q[0].float() @ rows.T * SCALE).logsumexp(1), rtol=0, atol=1e-2)
    assert lse[1].isposinf().all() and not out[1].any()


@pytest.mark.parametrize("heads", [8, 96])
@pytest.mark.parametrize("latent_format", ["fp8", "plain"])
def test_flashmla_refuses_other_head_counts(library, device, latent_format, heads):
    with pytest.raises(RuntimeError, match=f"Unsupported h_q: {heads}"):
        flashmla(library("flash_mla"), device, latent_format, heads)


def deepgemm(library, device, drafts, heads):
    """One request of 100 keys. Returns its last token's scores, and what they should be."""
    cache = nsa.Cache.allocate(nsa.Config(8, heads, SCALE), 2, device=device)
    slots = torch.arange(100, device=device)
    formats.write_index(cache, slots, normal(device, 100, 128))
    q, weights = normal(device, 1, drafts, heads, 128).to(torch.float8_e4m3fn), normal(device, drafts, heads).float()
    lengths = torch.arange(101 - drafts, 101, dtype=torch.int32, device=device)[None]
    table = torch.tensor([[0, 1, 0, 0]], dtype=torch.int32, device=device)
    schedule = library.get_paged_mqa_logits_metadata(lengths, 64, library.get_num_sms())
    keys = cache.index.view(2, 64, 1, 132)
    scores = library.fp8_fp4_paged_mqa_logits((q, None), keys, weights, lengths, table, schedule, 256)
    return scores[-1, :100], weights[-1] @ (q[0, -1].float() @ formats.read_index(cache, slots).T).relu()


@pytest.mark.parametrize(("drafts", "heads"), [(1, 32), (1, 64), (2, 32)])
def test_deepgemm_applies_relu_to_each_head_and_scales_the_keys(library, device, drafts, heads):
    scores, expected = deepgemm(library("deep_gemm"), device, drafts, heads)
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


def test_deepgemms_ragged_scores_start_at_each_range_and_keep_a_scale_of_nan(library, device):
    q, keys = normal(device, 2, 32, 128).to(torch.float8_e4m3fn), normal(device, 256, 128).to(torch.float8_e4m3fn)
    weights, scales = normal(device, 2, 32).float(), torch.ones(256, device=device)
    scales[75] = torch.nan
    starts, stops = torch.tensor([[0, 70], [70, 200]], dtype=torch.int32, device=device)
    scores = library("deep_gemm").fp8_fp4_mqa_logits(
        (q, None), (keys, scales), weights, starts, stops, clean_logits=False, max_seqlen_k=256
    )
    expected = (weights[1] @ (q[1].float() @ keys.float().T).relu() * scales)[70:200]
    torch.testing.assert_close(
        scores[1, :130], expected, rtol=0, atol=1e-3 * float(expected[6:].abs().max()), equal_nan=True
    )


@pytest.mark.parametrize(
    ("drafts", "heads", "limit"), [(3, 32, "next_n"), (4, 32, "next_n"), (1, 128, "(num_heads|smem_size)")]
)
def test_deepgemm_refuses_more_than_two_drafts_or_64_heads(library, device, drafts, heads, limit):
    with pytest.raises(RuntimeError, match=f"Assertion error.*{limit}"):
        deepgemm(library("deep_gemm"), device, drafts, heads)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0, 0, 5, 0, 0, 2, 0, 0], [0, 1, 2, 5]),
        ([-0.0, -0.0, 0, 0, 0, 0, 0, 0], [2, 3, 4, 5]),
        ([1, 2, torch.nan, 3, 4, 5, 0, 0], [2, 3, 4, 5]),
        ([-torch.inf] * 7 + [1], [0, 1, 2, 7]),
        ([1, 2], [0, 1, -1, -1]),
        ([], [-1, -1, -1, -1]),
    ],
    ids=["ties", "minus-zero", "nan", "minus-infinity", "short", "empty"],
)
def test_flashinfer_ranks_bits_and_its_picks_ascend(library, device, scores, expected):
    row = torch.tensor([scores + [9.0] * (8 - len(scores))], dtype=torch.float32, device=device)
    offsets, lengths = torch.tensor([[0], [len(scores)]], dtype=torch.int32, device=device)
    picks = library("flashinfer").top_k_ragged_transform(
        row, offsets, lengths, 4, deterministic=True, tie_break=1, dsa_graph_safe=True
    )
    assert picks.tolist() == [expected]
