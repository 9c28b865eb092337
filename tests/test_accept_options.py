"""`accept` with min-p, seeds and packed logits."""

import dataclasses
import functools
import sys
import types

import pytest
import torch
from support.stepping import CONFIG, no_waiting

import portable_nsa as nsa
from portable_nsa.conformance.drafts import coin
from portable_nsa.reference import provider


def planned(device, kind, *arguments, **options):
    table = torch.zeros(300, 4, dtype=torch.int32, device=device)
    return nsa.SparseAttention(CONFIG, device=device).plan(kind(table, *arguments, **options))


def lists(result):
    return [field.tolist() for field in result]


@pytest.mark.parametrize(
    "options, last",
    [
        *[({"min_p": 0}, 3), ({"min_p": 0.11}, 2), ({"min_p": 0.31}, 1), ({"min_p": 1}, 0)],
        ({"min_p": 0.31, "temperature": 2.0}, 3),  # the square root of 0.1 is 0.316
        ({"min_p": 0.11, "top_k": 2}, 1),
        ({"min_p": 0.31, "top_p": 0.6}, 1),  # had min-p come first, token 0 would hold 0.625 alone
    ],
    ids=str,
)
def test_min_p_applies_last(device, kernels, options, last):
    logits = torch.tensor([[[0.5, 0.3, 0.15, 0.05]]], device=device).log()
    result = nsa.accept([[0]], logits, uniforms=[[1.0]], kernels=kernels, **{"temperature": 1.0} | options)
    assert result.tokens.item() == last


def test_min_p_renormalises_before_a_draft_is_tried(device, kernels):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05], device=device).log().expand(3, 2, 4)
    uniforms = [[0.0, 0.37], [0.0, 0.38], [0.0, 0.0]]  # token 1 now has 0.375
    result = nsa.accept([[0, 1], [0, 1], [0, 2]], logits, temperature=1, min_p=0.5, uniforms=uniforms, kernels=kernels)
    assert result.counts.tolist() == [2, 1, 1]


def test_min_p_among_logits_that_are_not_finite(device, kernels):
    logits = torch.tensor([[0, -1, torch.nan], [torch.inf, 0, torch.inf], [-torch.inf] * 3], device=device)[:, None]
    options = {"temperature": 1.0, "uniforms": [[1.0]] * 3, "kernels": kernels}
    assert nsa.accept([[0]] * 3, logits, min_p=0.5, **options).tokens.tolist() == [[0], [2], [-1]]


def test_seeds_give_the_documented_coins_in_any_batch(device, kernels):
    generator, parents = torch.Generator().manual_seed(0), [-1, 0, 0, 1]
    logits, drafts = torch.randn(5, 4, 3, generator=generator).to(device), torch.randint(3, (5, 4), generator=generator)
    seeds, prefixes = [11, -5, 2**40, 11, 0], [3, 200, 0, 4, 9]
    coins = [
        [coin(seed, node, at + depth) for node, depth in enumerate([0, 1, 1, 2])]
        for seed, at in zip(seeds, prefixes, strict=True)
    ]
    expected = lists(nsa.accept(drafts, logits, parents=parents, temperature=1, uniforms=coins, kernels="reference"))
    state = torch.get_rng_state()
    for order in ([0, 1, 2, 3, 4], [4, 1], [2]):
        plan = planned(device, nsa.Batch.verify, [prefixes[r] for r in order], 4, parents=parents)
        own = logits[order]
        with no_waiting(kernels):
            options = {"plan": plan, "temperature": 1, "seeds": [seeds[r] for r in order], "kernels": kernels}
            result = nsa.accept(drafts[order], own, **options)
        assert lists(result) == [[field[r] for r in order] for field in expected]
    assert torch.equal(torch.get_rng_state(), state)


def test_packed_chains_give_what_each_gives_alone(device, kernels):
    generator, lengths, prefixes = torch.Generator().manual_seed(1), [3, 1, 0, 5, 2], [7, 0, 3, 60, 9]
    logits = torch.randn(12, 4, generator=generator).to(device)[:11, :3]
    drafts = logits.argmax(1).roll(1)
    options = {"temperature": 0.5, "min_p": 0.1, "kernels": kernels}
    plan = planned(device, nsa.Batch.extend, prefixes, lengths)
    with no_waiting(kernels):
        result = nsa.accept(drafts, logits, plan=plan, seeds=range(5), **options)
    assert result.tokens.shape == (5, 5) and result.counts[2] == 0 and result.counts.max() > 2
    for request, (own, rows) in enumerate(zip(drafts.split(lengths), logits.split(lengths), strict=True)):
        if len(own):
            plan = planned(device, nsa.Batch.verify, [prefixes[request]], len(own))
            alone = nsa.accept(own, rows, plan=plan, seeds=[request], **options)
            assert result.tokens[request].tolist() == alone.tokens[0].tolist() + [-1] * (5 - len(own))


def test_packed_chains_past_a_tile_of_requests_and_in_halves(device, kernels):
    lengths = [2, *[0] * 256, 1, 2]
    batch = nsa.Batch.extend(torch.zeros(259, 1, dtype=torch.int32, device=device), [0] * 259, lengths)
    drafts, logits = torch.arange(5, device=device), torch.eye(6, device=device)[1:]
    attn, emitted = nsa.SparseAttention(CONFIG, device=device), []
    for half in batch.split(at=3):
        own = half.token_slice
        emitted += nsa.accept(drafts[own], logits[own], plan=attn.plan(half), kernels=kernels).tokens.tolist()
    assert emitted == [[1, 2], *[[-1, -1]] * 256, [3, -1], [4, 5]]


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_a_packed_step_without_tokens(device, kernels, lengths):
    plan = planned(device, nsa.Batch.extend, [0] * len(lengths), lengths)
    result = nsa.accept([], torch.zeros(0, 5, device=device), plan=plan, kernels=kernels)
    assert result.counts.tolist() == lengths


def test_a_packed_row_without_a_distribution_names_its_request(device, kernels):
    plan = planned(device, nsa.Batch.extend, [0, 0], [3, 1], rows=[8, 5])
    logits = torch.zeros(4, 5, device=device)
    logits[3] = torch.nan
    assert nsa.accept([0] * 4, logits, plan=plan, kernels=kernels).counts.tolist() == [3, 0]
    with pytest.raises(nsa.InputError) as fault:
        plan.check()
    assert fault.value.row == 5


def test_a_provider_that_does_not_read_a_field_never_gets_it(monkeypatch, forget):
    """Even if it is a copy of a kernel that does."""
    base = provider.load(None)["accept"]
    older = dataclasses.replace(base, run=lambda call: base.run(call))
    monkeypatch.setitem(sys.modules, "older", types.SimpleNamespace(load=lambda target: {"accept": older}))
    accept, logits = functools.partial(nsa.accept, [[0, 0]], kernels="module:older"), torch.zeros(1, 2, 3)
    verify, extend = planned("cpu", nsa.Batch.verify, [0], 2), planned("cpu", nsa.Batch.extend, [0], [2])
    assert accept(logits, plan=verify, min_p=0.5, seeds=[1]).counts.item() == 2  # greedy, so neither matters
    assert accept(logits[0], plan=verify, temperature=1e-3, top_k=1, min_p=0).counts.item() == 2
    for field, rows, options in (
        ("min_p", logits, {"min_p": 0.5}),
        ("seeds", logits, {"plan": verify, "seeds": [1]}),
        ("new_lens", logits[0], {"plan": extend}),
    ):
        with pytest.raises(nsa.UnsupportedError, match=f"does not read {field}"):
            accept(rows, temperature=1.0, **options)
