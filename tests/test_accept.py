"""The rules of `accept`, on vocabularies small enough to work out by hand."""

import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.stepping import CONFIG, ON_GPU, captured, no_waiting

import portable_nsa as nsa

NAN, INF = math.nan, math.inf


@pytest.fixture(params=["reference", "portable"])
def kernels(request):
    return request.param


def emitted(device, kernels, probabilities, uniforms, drafts=None, **options):
    """The tokens for each row of `uniforms`, when every node's target is `probabilities`."""
    requests, nodes = len(uniforms), len(uniforms[0])
    logits = torch.tensor(probabilities, device=device).log().expand(requests, nodes, -1)
    drafts = [[0, *(drafts or [])]] * requests
    result = nsa.accept(drafts, logits, uniforms=uniforms, kernels=kernels, **{"temperature": 1.0, **options})
    return [tokens[:count] for tokens, count in zip(result.tokens.tolist(), result.counts.tolist(), strict=True)]


def test_a_greedy_tree(device, kernels):
    logits = torch.eye(80, device=device)[torch.tensor([[10, 12, 0, 77], [11, 0, 55, 0]])]
    result = nsa.accept([[9, 10, 11, 12]] * 2, logits, parents=[-1, 0, 0, 1], kernels=kernels)
    assert result.tokens.tolist() == [[10, 12, 77, -1], [11, 55, -1, -1]]
    assert result.path.tolist() == [[0, 1, 3, -1], [0, 2, -1, -1]]
    assert result.counts.tolist() == [3, 2]


def test_temperature_is_not_ignored(device, kernels):
    assert emitted(device, kernels, [0.6, 0.4], [[0.1, 0.7], [0.1, 0.59]], [0]) == [[1], [0, 0]]
    assert emitted(device, kernels, [0.6, 0.4], [[0.1, 0.69], [0.1, 0.7]], [0], temperature=0.5) == [[0, 0], [1]]


def test_both_comparisons_are_strict(device, kernels):
    assert emitted(device, kernels, [0.5, 0.5], [[0.5, 0.5], [0.5, 0.49]], [0]) == [[1], [0, 1]]


def test_a_token_of_probability_zero_is_never_emitted(device, kernels):
    assert emitted(device, kernels, [0.0, 1.0, 0.0], [[0.0, 0.0], [1.0, 1.0]], [0]) == [[1], [1]]
    assert emitted(device, kernels, [0.0, 1.0, 0.0], [[1.0, 1.0]], [1]) == [[1, 1]]


def test_a_rejection_raises_its_siblings_odds_and_a_repeat_has_none(device, kernels):
    uniforms = [[0.0, 0.51, 0.0, 0.59], [0.0, 0.51, 0.0, 0.61]]
    assert emitted(device, kernels, [0.5, 0.3, 0.2], uniforms, [0, 0, 1], parents=[-1, 0, 0, 0]) == [[1, 0], [2]]


def test_a_rejection_subtracts_the_drafts_distribution(device, kernels):
    q = torch.tensor([0.8, 0.15, 0.05], device=device).expand(3, 1, 3)  # leaves [0, 0.5, 0.5]
    uniforms = [[0.0, 0.62], [0.49, 0.63], [0.51, 0.63]]
    assert emitted(device, kernels, [0.5, 0.3, 0.2], uniforms, [0], draft_probs=q) == [[0, 0], [1], [2]]


def test_draft_probabilities_rounded_up_still_leave_a_token(device, kernels):
    q = torch.tensor([[[0.51, 0.51, 0.01]]], device=device)
    assert emitted(device, kernels, [0.5, 0.5, 0.0], [[0.0, 0.99]], [1], draft_probs=q) == [[1]]
    assert emitted(device, kernels, [0.5, 0.5, 0.0], [[0.0, 0.99]], [2], draft_probs=q) == [[0]]


@pytest.mark.parametrize(
    "options, kept",
    [
        ({"top_k": 2}, 2),
        ({"top_k": 3}, 4),  # ties stay together
        ({"top_k": 1}, 1),
        ({"top_k": -1}, 5),
        ({"top_k": 1 << 40}, 5),
        ({"top_p": 1e-9}, 1),
        ({"top_p": 0.41}, 2),
        ({"top_p": 0.66}, 4),
        ({"top_k": 2, "top_p": 0.6}, 1),  # top-p is a share of what top-k kept
        ({"temperature": 0.5, "top_p": 0.55}, 1),  # and both follow the temperature
    ],
    ids=str,
)
def test_what_top_k_and_top_p_keep(device, kernels, options, kept):
    assert emitted(device, kernels, [0.4, 0.25, 0.15, 0.15, 0.05], [[1.0]], **options) == [[kept - 1]]


def test_top_k_of_one_is_greedy_even_in_a_tie(device, kernels):
    assert emitted(device, kernels, [0.2, 0.4, 0.4], [[0.9]], top_k=1) == [[1]]


@pytest.mark.parametrize("temperature", [0.0, 1e-44, 1.0, 1e38])
def test_logits_that_are_not_finite(device, kernels, temperature):
    rows = [[NAN, NAN, NAN], [-INF, -INF, -INF], [NAN, -3.0, NAN], [5.0, NAN, INF], [-INF, -INF, -3e38]]
    logits = torch.tensor(rows, device=device)[:, None].expand(-1, 2, -1)
    for top_p in (None, 0.5):
        options = {"temperature": temperature, "top_p": top_p, "uniforms": [[0.9, 0.0]] * 5}
        result = nsa.accept([[0, 1]] * 5, logits, kernels=kernels, **options)
        assert result.tokens.tolist() == [[-1, -1], [-1, -1], [1, 1], [2, -1], [2, -1]]


def test_a_stop_token_that_was_drawn_or_accepted_ends_the_result(device, kernels):
    uniforms = [[0.9, 0.0, 0.0], [0.0, 0.0, 0.9]]
    assert emitted(device, kernels, [0.5, 0.5], uniforms, [0, 0], stop_tokens=1) == [[0, 0, 1], [0, 1]]
    assert emitted(device, kernels, [0.5, 0.5], uniforms, [0, 0], stop_tokens=[*range(2, 70), 0]) == [[0], [0]]
    assert emitted(device, kernels, [0.5, 0.5], uniforms, [0, 0], max_new=[2, -3]) == [[0, 0], []]


def test_a_chain_may_be_longer_than_any_tree(device, kernels):
    drafts = torch.arange(150, device=device).repeat(2, 1)
    drafts[1, 3] = 0
    result = nsa.accept(drafts, torch.eye(160, device=device)[1:151].expand(2, -1, -1), kernels=kernels)
    assert result.tokens.tolist() == [list(range(1, 151)), [1, 2, 3] + [-1] * 147]


def test_no_requests(device, kernels):
    drafts, logits = torch.zeros(0, 4, dtype=torch.int32, device=device), torch.zeros(0, 4, 9, device=device)
    result = nsa.accept(drafts, logits, temperature=[], parents=[-1, 0, 0, 1], kernels=kernels)
    assert [tuple(field.shape) for field in result] == [(0, 4), (0,), (0, 4)]


def test_the_kernels_agree_with_the_reference_on_random_trees(device):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    requests, nodes, vocabulary = 4000 if ON_GPU else 24, 6, 5
    logits = torch.randint(-2, 3, (requests, nodes, vocabulary), generator=generator).float().to(device)
    drafts = torch.randint(-1, vocabulary + 1, (requests, nodes), generator=generator)
    choices = {"temperature": [0, 0.7, 1, 2], "top_k": [0, 0, 1, 2, 4], "top_p": [1, 1, 0.31, 0.83], "max_new": [2, 9]}
    options = {name: rng.choices(values, k=requests) for name, values in choices.items()}
    options["parents"] = [[-1] + [rng.randrange(node) for node in range(1, nodes)] for _ in range(requests)]
    options["uniforms"] = torch.rand(requests, nodes, generator=generator)
    options["stop_tokens"] = torch.randint(-1, 12, (requests, 2), generator=generator)
    got, expected = (nsa.accept(drafts, logits, kernels=name, **options) for name in ("portable", "reference"))
    assert [field.tolist() for field in got] == [field.tolist() for field in expected]
    assert expected.counts.max() > 1


def test_every_way_to_give_a_setting_means_the_same(device):
    logits = torch.randn(3, 2, 16, generator=torch.Generator().manual_seed(0)).to(device)
    drafts, uniforms = [[0, 1]] * 3, [[0.7, 0.9]] * 3
    expected = nsa.accept(drafts, logits, temperature=2, top_k=3, top_p=0.75, uniforms=uniforms).tokens
    for convert in (tuple, np.array, torch.tensor, lambda values: torch.tensor(values, device=device)):
        options = {"temperature": convert([[2]] * 3), "top_k": convert([3] * 3), "top_p": convert([0.75] * 3)}
        assert torch.equal(nsa.accept(convert(drafts), logits, uniforms=convert(uniforms), **options).tokens, expected)


def test_a_generator_repeats_its_draws_and_greedy_uses_none(device):
    generator, logits = torch.Generator(device), torch.zeros(64, 1, 16, device=device)
    draws = [
        nsa.accept([[0]] * 64, logits, temperature=1, generator=generator.manual_seed(seed)).tokens.tolist()
        for seed in (1, 1, 2)
    ]
    assert draws[0] == draws[1] != draws[2]
    state = generator.get_state()
    nsa.accept([[0]] * 64, logits, generator=generator)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_graph_reads_new_settings_and_draws_new_uniforms(device):
    logits, drafts = torch.zeros(64, 2, 20_000, device=device), torch.ones(64, 2, dtype=torch.int64, device=device)
    temperature, stops = torch.zeros(64, device=device), torch.tensor([7], device=device)
    with no_waiting():
        nsa.accept([[0, 1]] * 64, logits, temperature=[1] * 64, top_p=0.9, stop_tokens=[7])
    step = captured(lambda: nsa.accept(drafts, logits, temperature=temperature, top_p=0.9, stop_tokens=stops))
    assert step().tokens[:, 0].tolist() == [0] * 64
    temperature.fill_(1)
    assert len({*step().tokens[:, 0].tolist(), *step().tokens[:, 0].tolist()}) > 120
    with pytest.raises(nsa.InputError, match=r"stop_tokens: .*while a graph is captured"):
        captured(lambda: nsa.accept(drafts + 0, logits, stop_tokens=[7]))


def plan_of(make):
    return nsa.SparseAttention(CONFIG, device="cpu").plan(make(torch.arange(3)[:, None]))


VERIFY = plan_of(lambda table: nsa.Batch.verify(table, [0, 0], 3))
EXTEND = plan_of(lambda table: nsa.Batch.extend(table, [0, 0], [2, 4]))


@pytest.mark.parametrize(
    "name, options",
    [
        ("target_logits", {"target_logits": torch.zeros(6, 5)}),
        ("target_logits", {"target_logits": torch.zeros(2, 3, 0)}),
        ("target_logits", {"target_logits": torch.zeros(2, 3, 5, dtype=torch.int32)}),
        ("draft_tokens", {"draft_tokens": [[0, 0]] * 2}),
        ("draft_tokens", {"draft_tokens": torch.zeros(2, 3)}),
        ("draft_tokens", {"plan": plan_of(lambda table: nsa.Batch.verify(table, [0, 0, 0], 3))}),
        ("plan", {"plan": plan_of(lambda table: nsa.Batch.verify(table, [0, 0, 0], 2))}),
        ("plan", {"plan": plan_of(lambda table: nsa.Batch.extend(table, [0, 0], [2, 4]))}),
        ("plan", {"plan": plan_of(lambda table: nsa.Batch.verify(table, [0, 0], 3).split(4)[1])}),
        ("parents", {"plan": plan_of(lambda table: nsa.Batch.verify(table, [0, 0], 3)), "parents": [-1, 0, 0]}),
        ("parents", {"parents": [-1, 2, 0]}),
        *(("temperature", {"temperature": value}) for value in (-1, NAN, INF, [1, -1], [1], "hot", None, True)),
        *(("top_p", {"top_p": value}) for value in (0, 1.5, NAN, [0.5, 0])),
        *(("top_k", {"top_k": value}) for value in (2.5, [1, 2, 3], True)),
        *(("min_p", {"min_p": value}) for value in (-0.1, 1.5, NAN, [0.5, 2], [0.5])),
        ("plan", {"seeds": [1, 2]}),
        *(("seeds", {"plan": VERIFY, "seeds": value}) for value in (7, [1], [0.5, 1], [2**63, 1])),
        ("seeds", {"plan": VERIFY, "seeds": [1, 2], "generator": torch.Generator()}),
        ("seeds", {"plan": VERIFY, "seeds": [1, 2], "uniforms": torch.zeros(2, 3)}),
        ("target_logits", {"plan": EXTEND, "target_logits": torch.zeros(5, 5)}),
        *(
            ("draft_tokens", {"plan": EXTEND, "target_logits": torch.zeros(6, 5), "draft_tokens": drafts})
            for drafts in ([[0] * 3] * 2, [[0] * 4], [0] * 5)
        ),
        *(
            ("plan", {"plan": plan_of(half), "target_logits": torch.zeros(3, 5)})
            for half in (
                lambda table: nsa.Batch.extend(table, [0, 0], [2, 4]).split(3)[0],
                lambda table: nsa.Batch.extend(table, [0, 0], [2, 4]).split(3)[1],
            )
        ),
        ("max_new", {"max_new": [1]}),
        ("stop_tokens", {"stop_tokens": [[1]] * 3}),
        ("stop_tokens", {"stop_tokens": "eos"}),
        ("draft_probs", {"draft_probs": torch.zeros(2, 3, 5)}),
        ("draft_probs", {"draft_probs": torch.zeros(2, 2, 5), "parents": [-1, 0, 0]}),
        ("uniforms", {"uniforms": torch.zeros(2, 2)}),
        ("uniforms", {"uniforms": torch.full((2, 3), -0.1)}),
        ("generator", {"generator": 5}),
        ("generator", {"generator": torch.Generator(), "uniforms": torch.zeros(2, 3)}),
        ("group", {"group": "world"}),
        ("kernels", {"kernels": "fast"}),
    ],
)
def test_bad_input_is_refused_by_name_before_a_number_is_drawn(name, options):
    arguments = {"draft_tokens": [[0] * 3] * 2, "target_logits": torch.zeros(2, 3, 5), "temperature": 1.0} | options
    state = torch.get_rng_state()
    with pytest.raises(nsa.InputError, match=f"^{name}: expected"):
        nsa.accept(**arguments)
    assert torch.equal(torch.get_rng_state(), state)


RANK = """
import datetime, sys, torch, torch.distributed as dist
import portable_nsa as nsa

rank, device = int(sys.argv[1]), sys.argv[3]
dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=120), 2, rank)
logits = torch.ones(8, 2, 16, device=device)
logits[:, 0, 1] += rank * 2**-23
for group in (None, dist.group.WORLD, dist.new_group([1])):
    for temperature in (0, 1):
        torch.manual_seed(rank)
        if isinstance(group, int):
            print("no member")
        else:
            print([field.tolist() for field in nsa.accept([[0, 0]] * 8, logits, temperature=temperature, group=group)])
dist.destroy_process_group()
"""


def test_ranks_that_disagree_get_the_first_ranks_verdict(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command, root = [sys.executable, "-c", RANK], Path(nsa.__file__).parent.parent
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store", str(device)], stdout=subprocess.PIPE, text=True, cwd=root)
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=180)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = ([line for line in output if not line.startswith("[Gloo]")] for output in outputs)
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert first[0] != second[0] and first[1] != second[1]
    assert first[2:4] == second[2:4] == first[:2]
    assert second[4:] == second[:2]  # a group's first rank need not be the world's
