"""The Triton kernels against the reference, on rows long enough for many chunks and for a guessed cut-off."""

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.bench import accept as bench
from portable_nsa.kernels import accept as launcher
from portable_nsa.reference.accept import distribution
from portable_nsa.reference.compare import Mismatch

VOCABULARY = 154_880 if torch.cuda.is_available() else 20_000


def zipf(shape, generator):
    """Like a language model's: a few heavy tokens, a long tail, and low ids more likely."""
    rank = torch.arange(1, shape[-1] + 1)
    return -1.3 * rank.log() + 1.5 * torch.randn(shape, generator=generator)


def masked(shape, generator, kept, fill):
    logits = torch.randn(shape, generator=generator)
    return logits.masked_fill(torch.rand(shape, generator=generator) > kept, fill)


ROWS = {
    "flat": lambda shape, generator: torch.randn(shape, generator=generator),
    "peaked": lambda shape, generator: 4 * torch.randn(shape, generator=generator) + 10,
    "zipf": zipf,
    "ties": lambda shape, generator: torch.randn(shape, generator=generator).bfloat16().float(),
    "grammar": lambda shape, generator: masked(shape, generator, 0.002, -torch.inf),
    "half-masked": lambda shape, generator: masked(shape, generator, 0.5, torch.finfo(torch.float32).min),
    "nan": lambda shape, generator: masked(shape, generator, 0.9, torch.nan),
    # No list can hold the ties at these cut-offs.
    "constant": lambda shape, generator: torch.zeros(shape),
    "three-values": lambda shape, generator: torch.randint(3, shape, generator=generator).float() - 1,
}
TYPICAL = ["flat", "peaked", "zipf", "ties", "grammar", "half-masked"]
SETTINGS = {
    "temperature": [1.0, 0.7, 1.0, 0.6, 0.0, 1.3],
    "top_k": [0, 50, 0, 1000, 5, -1],
    "top_p": [0.9, 0.95, 1.0, 1.0, 0.5, 0.3],
}


def step(kind, device, nodes=2, vocabulary=VOCABULARY, seed=0):
    """Drafts among their parent's best tokens, and uniforms spread over many magnitudes, so that some pass."""
    generator, requests = torch.Generator().manual_seed(seed), len(SETTINGS["top_k"])
    logits = ROWS[kind]((requests, nodes, vocabulary), generator)
    drafts = logits.nan_to_num(-torch.inf).topk(2).indices[:, :, seed % 2].roll(1, 1)
    uniforms = torch.rand(requests, nodes, generator=generator)
    uniforms[::2, 1:] **= 12
    return drafts.to(device), logits.to(device), uniforms.to(device)


def agree(drafts, logits, uniforms, **options):
    result = nsa.accept(drafts, logits, uniforms=uniforms, kernels="portable", **options)
    bench.check(result, drafts, logits, uniforms, **options)
    return result


def spy_on(monkeypatch, name, change=lambda result: None):
    original, results = getattr(launcher, name), []

    def spy(*args):
        results.append(original(*args))
        change(results[-1])
        return results[-1]

    monkeypatch.setattr(launcher, name, spy)
    return results


def assert_exact_cuts(cuts, logits):
    """Each cut-off keeps the reference's tokens for a top-p within fp32's rounding of the one given."""
    rows = logits.flatten(0, 1)
    temperature, top_k, top_p = (
        torch.tensor(values, device=rows.device).repeat_interleave(logits.shape[1]) for values in SETTINGS.values()
    )
    cut = (temperature > 0) & ((top_k > 0) | (top_p < 1))
    fewest, most = (
        distribution(rows, temperature, top_k, torch.where(top_p < 1, top_p.double() + error, 1)) > 0
        for error in (-1e-6, 1e-6)
    )
    kept = (rows >= cuts[:, :1]) & (rows > -1e30)
    assert not (fewest & ~kept)[cut].any()
    assert not (kept & ~most)[cut].any()
    top = rows.nan_to_num(-torch.inf).amax(1, keepdim=True)
    weight = torch.where(kept, ((rows.double() - top) / temperature[:, None]).exp(), 0).sum(1)
    torch.testing.assert_close(cuts[cut, 1].double(), weight[cut], rtol=2e-6, atol=0)


@pytest.mark.parametrize("kind", ROWS)
def test_cut_offs_are_exact(device, monkeypatch, kind):
    cuts, guesses = spy_on(monkeypatch, "_cut_rows"), spy_on(monkeypatch, "_bracket")
    drafts, logits, uniforms = step(kind, device, nodes=2 if device.type == "cuda" or kind == "zipf" else 1)
    agree(drafts, logits, uniforms, **SETTINGS)
    assert_exact_cuts(cuts[0], logits)
    if kind in TYPICAL:  # a miss would be right too, but slow
        (bounds, lengths), cutoffs = guesses[0], cuts[0][:, 0]
        assert ((bounds[:, 0] <= cutoffs) & (cutoffs <= bounds[:, 1])).all()
        assert lengths.max() <= VOCABULARY // 8


@pytest.mark.parametrize("lower, upper", [(3.9, torch.inf), (-3.0, -2.5), (-torch.inf, -3.0), (-torch.inf, torch.inf)])
def test_a_bad_guess_changes_nothing(device, monkeypatch, lower, upper):
    def spoil(guess):
        guess[0][:, 0] = lower
        for request, top_k in enumerate(SETTINGS["top_k"]):
            guess[0][request, 1] = torch.inf if top_k > 0 else upper

    spy_on(monkeypatch, "_bracket", spoil)
    cuts = spy_on(monkeypatch, "_cut_rows")
    drafts, logits, uniforms = step("flat", device, nodes=1)
    agree(drafts, logits, uniforms, **SETTINGS)
    assert_exact_cuts(cuts[0], logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logits_in_a_wider_unaligned_buffer(device, dtype):
    drafts, logits, uniforms = step("peaked", device, vocabulary=9001)
    buffer = torch.full((len(logits), 3, 9010), 99.0, dtype=dtype, device=device)
    buffer[:, 1:, 3:9004] = logits
    agree(drafts, buffer[:, 1:, 3:9004], uniforms, **SETTINGS)


def test_draft_probabilities(device):
    _, logits, uniforms = step("zipf", device, nodes=3)
    generator = torch.Generator().manual_seed(1)
    probs = (logits.cpu() + torch.randn(logits.shape, generator=generator)).softmax(2)
    drafts = probs.flatten(0, 1).multinomial(1, generator=generator).view(-1, 3).roll(1, 1).to(device)
    result = agree(drafts, logits, uniforms, draft_probs=probs.to(device)[:, :2], **SETTINGS)
    assert result.counts.min() < 3 and result.counts.max() > 1


def test_rejected_siblings_in_many_chunks(device):
    _, logits, uniforms = step("peaked", device, nodes=7)
    drafts = logits[:, 0].topk(5).indices[:, [0, 0, 1, 1, 2, 3, 4]]
    uniforms[:, 1:] = 0.95
    result = agree(drafts, logits, uniforms, parents=[-1] + [0] * 6, temperature=SETTINGS["temperature"])
    assert (result.counts == 1).any()


def test_greedy_ties_across_chunks_go_to_the_lower_token(device):
    logits = torch.zeros(1, 3, VOCABULARY, device=device)
    logits[0, 0, [VOCABULARY - 1, 4096, 9000]] = logits[0, 1, [4095, 4096]] = logits[0, 2, -1] = 1
    assert nsa.accept([[0, 4096, 4095]], logits, kernels="portable").tokens.tolist() == [[4096, 4095, VOCABULARY - 1]]


def test_a_request_has_the_same_bits_on_every_run_and_in_any_batch(device, monkeypatch):
    cuts = spy_on(monkeypatch, "_cut_rows")
    drafts, logits, uniforms = step("flat", device)
    for requests in [6, 2] + [6] * 20 * (device.type == "cuda"):
        options = {name: values[:requests] for name, values in SETTINGS.items()}
        nsa.accept(drafts[:requests], logits[:requests], uniforms=uniforms[:requests], kernels="portable", **options)
        assert torch.equal(cuts[-1].view(torch.int32), cuts[0][: 2 * requests].view(torch.int32))


def test_rows_past_two_to_the_31_logits(device):
    if device.type != "cuda":
        pytest.skip("needs 4 GiB")
    drafts, logits, uniforms = step("peaked", device)
    stride = (1 << 31) // (len(logits) - 1) // 16 * 16 + 16
    buffer = torch.empty(stride * (len(logits) - 1) + logits[0].numel(), dtype=torch.bfloat16, device=device)
    agree(drafts, buffer.as_strided(logits.shape, (stride, VOCABULARY, 1)).copy_(logits), uniforms, **SETTINGS)


def test_the_check_notices_a_wrong_token_and_a_wrong_path(device):
    drafts, logits, uniforms = step("peaked", device, vocabulary=64)
    result = nsa.accept(drafts, logits, uniforms=uniforms, temperature=1.0, kernels="reference")
    bench.check(result, drafts, logits, uniforms, temperature=1.0)
    for field in result._fields:
        with pytest.raises(Mismatch):
            wrong = result._replace(**{field: getattr(result, field) + 1})
            bench.check(wrong, drafts, logits, uniforms, temperature=1.0)


def test_the_benchmark_reports_every_mode():
    rows = bench.measure(torch.device("cpu"), peers=False)
    assert [row["mode"] for row in rows] == [mode.name for mode in bench.MODES]
    assert all(row["us"] > 0 and row["mode"] in bench.table(rows) for row in rows)
    assert rows[0]["peer"] == "torch.argmax"
