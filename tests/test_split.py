"""Two-batch overlap: where a step is cut, and that its halves do exactly what the whole does."""

import dataclasses
import functools

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.stepping import (
    CONFIG,
    ON_GPU,
    at_once,
    clone,
    history,
    is_interpreted,
    layer_inputs,
    no_waiting,
    same_bytes,
)

import portable_nsa as nsa

REQUESTS, LENGTH, LONGEST = 6, CONFIG.topk + 192, CONFIG.topk + 1088
TABLE = torch.zeros(8, 32, dtype=torch.int32)


@functools.cache
def world(device, length):
    return history(REQUESTS, length, device)


def unseen(batch):
    """The batch as if its lengths were on a GPU, where there is none to put them on."""
    scalars = frozenset(name for name in batch._on_host if isinstance(getattr(batch, f"_{name}"), int))
    return batch if ON_GPU else dataclasses.replace(batch, _on_host=scalars)


@pytest.mark.parametrize(
    "new_lens, cut",
    [
        *[([1], 0), ([3, 4], 3), ([100, 1, 1], 51), ([], 0), ([0, 0], 0)],
        *[([42], 21), ([42, 999], 520), ([999, 42], 520), ([498, 502], 498)],
        *[([48, 52], 48), ([47, 53], 50), ([100], 50), ([1, 1, 1], 2), ([50, 1, 49], 50), ([3, 100, 5], 54)],
    ],
    ids=str,
)
def test_where_an_extend_is_cut(new_lens, cut):
    first, second = nsa.Batch.extend(TABLE, [0] * len(new_lens), new_lens).split()
    assert (first.token_slice, second.token_slice) == (slice(0, cut), slice(cut, sum(new_lens)))


@pytest.mark.parametrize(
    "new_lens, at, waits",
    [
        *[([48, 52], None, False), ([47, 53], None, True), ([1], None, False), ([], None, False)],
        *[([4, 0, 4], 4, False), ([4, 4], 5, True), ([4, 4], 0, False), ([4, 4], 8, False)],
    ],
    ids=str,
)
def test_only_a_half_that_continues_a_request_must_wait(new_lens, at, waits):
    batch = nsa.Batch.extend(TABLE, [0] * len(new_lens), new_lens)
    assert [each.must_wait for each in (batch, *batch.split(at))] == [False, False, waits]


def test_who_must_wait_among_quarters_drafts_padding_and_unseen_lengths(device):
    halves = nsa.Batch.extend(TABLE, [0, 0], [6, 2]).split(at=4)
    assert [quarter.must_wait for half in halves for quarter in half.split(at=2)] == [False, True, True, False]
    verify = nsa.Batch.verify(TABLE, [0] * 4, 3)
    assert (verify.split()[1].must_wait, verify.split(at=4)[1].must_wait) == (False, True)
    assert not nsa.Batch.extend(TABLE, [0], [3], num_tokens=9).split(at=5)[1].must_wait
    lengths = torch.tensor([4, 4], device=device)
    first, second = unseen(nsa.Batch.extend(TABLE, [0, 0], lengths, num_tokens=8)).split()
    assert (first.must_wait, second.must_wait) == (False, True)


def test_the_threshold_decides_whether_a_request_is_cut():
    batch = nsa.Batch.extend(TABLE, [0, 0], [40, 60])
    assert [(half.num_requests, half.num_tokens) for half in batch.split(threshold=0.4)] == [(1, 40), (1, 60)]
    assert [(half.num_requests, half.num_tokens) for half in batch.split(threshold=0.41)] == [(2, 50), (1, 50)]


@pytest.mark.parametrize("requests", [0, 1, 2, 3, 8])
@pytest.mark.parametrize("drafts, parents", [(1, None), (4, None), (4, [-1, 0, 0, 1])])
def test_verify_is_cut_between_requests_without_reading_a_length(requests, drafts, parents):
    unreadable = torch.empty(requests, dtype=torch.int32, device="meta")
    halves = nsa.Batch.verify(TABLE, unreadable, drafts, parents=parents, rows=unreadable).split()
    sizes = requests // 2, requests - requests // 2
    assert [(half.num_requests, half.num_tokens) for half in halves] == [(size, size * drafts) for size in sizes]


def test_with_new_lens_on_a_device_both_halves_keep_every_request():
    unreadable = torch.empty(3, dtype=torch.int32, device="meta")
    halves = nsa.Batch.extend(TABLE, unreadable, unreadable, num_tokens=11).split()
    assert [(half.num_requests, half.token_slice) for half in halves] == [(3, slice(0, 5)), (3, slice(5, 11))]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"at": 6}, "at: .*tree cannot be cut"),
        ({"at": 9}, "at: .*from 0 to 8"),
        ({"at": -1}, "at: "),
        ({"at": 2.0}, "at: "),
        ({"threshold": 0.6}, "threshold: "),
        ({"threshold": float("nan")}, "threshold: "),
    ],
)
def test_bad_cuts_are_refused(options, message):
    with pytest.raises(nsa.InputError, match=message):
        nsa.Batch.verify(TABLE, [5, 5], 4, parents=[-1, 0, 0, 1]).split(**options)


def assert_parts_equal_whole(batch, parts, device, kernels, length=LENGTH):
    """Runs the parts at once, with only the order that a cut request needs: stores before selections."""
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels, batch_invariant=True)
    q, latent, index_q, index_k, weights = layer_inputs(batch.num_tokens, device, seed=1)
    before = world(device, length)[1]
    whole_cache, cache = clone(before), clone(before)

    def store(plan, cache, own):
        attn.store(plan, cache, latent[own], index_k[own])

    def read(plan, cache, own):
        picks = attn.select(plan, cache, index_q[own], weights[own])
        return plan.positions, plan.slots, picks, *attn.attend(plan, cache, q[own], picks, return_lse=True)

    with no_waiting(kernels):
        whole_plan, plans = attn.plan(batch), [attn.plan(part) for part in parts]
        store(whole_plan, whole_cache, batch.token_slice)
        whole = read(whole_plan, whole_cache, batch.token_slice)
        shares = [(plan, cache, part.token_slice) for plan, part in zip(plans, parts, strict=True)]
        at_once(*(functools.partial(store, *share) for share in shares))
        results = at_once(*(functools.partial(read, *share) for share in shares))
    for name, expected, *pieces in zip(("positions", "slots", "picks", "out", "lse"), whole, *results, strict=True):
        assert torch.equal(torch.cat(pieces), expected), name
    assert same_bytes(cache, whole_cache)
    live = whole_plan.slots >= 0
    assert torch.equal(whole[3].flatten(1).any(1), live)
    assert same_bytes(cache, before) != bool(live.any())
    for plan in (whole_plan, *plans):
        plan.check()


def test_verify_with_prefixes_only_on_the_device(device, kernels):
    """The crash of two-batch overlap under SGLang's spec v2, whose split read a host copy that is never made."""
    table, prefix_lens = world(device, LENGTH)[0], torch.tensor([CONFIG.topk + 62, 7, CONFIG.topk - 2], device=device)
    with no_waiting():
        batch = unseen(nsa.Batch.verify(table, prefix_lens, 4))
        halves = batch.split()
    assert [half.num_tokens for half in halves] == [4, 8]
    assert_parts_equal_whole(batch, halves, device, kernels)


@pytest.mark.parametrize("new_lens", [[1], [3, 4], [100, 1, 1], [], [42], [42, 999], [999, 42], [498, 502]], ids=str)
def test_awkward_extends_join_to_the_whole(device, kernels, new_lens):
    if is_interpreted(kernels) and sum(new_lens) > 8:
        pytest.skip("too many tokens for the interpreter")
    prefix_lens = [CONFIG.topk - 40, CONFIG.topk + 63, 0][: len(new_lens)]
    batch = nsa.Batch.extend(world(device, LONGEST)[0], prefix_lens, new_lens)
    assert_parts_equal_whole(batch, batch.split(), device, kernels, LONGEST)


def draw_batch(draw, device):
    """Any kind of batch, and the tokens that must stay together."""
    requests = draw(st.sampled_from([3, 2, 5, 6, 1, 0]))
    each = functools.partial(st.lists, min_size=requests, max_size=requests)
    prefixes = st.integers(CONFIG.topk - 8, CONFIG.topk + 140) | st.sampled_from([-1, -5, 0, 62, CONFIG.topk + 60])
    on_device = draw(st.booleans())
    place = functools.partial(torch.tensor, dtype=torch.int32, device=device) if on_device else list
    table, prefix_lens = world(device, LENGTH)[0], place(draw(each(prefixes)))
    rows = place(draw(st.permutations(range(REQUESTS)))[:requests]) if draw(st.booleans()) else None
    kind = draw(st.sampled_from(["extend", "tree", "chain", "mixed", "decode"]))
    if kind == "decode":
        return nsa.Batch.decode(table, prefix_lens, rows=rows), 1
    if kind == "chain":
        return nsa.Batch.verify(table, prefix_lens, draw(st.integers(2, 6)), rows=rows), 1
    if kind == "tree":
        nodes = draw(st.integers(2, 7))
        trees = draw(each(st.tuples(st.just(-1), *(st.integers(0, node - 1) for node in range(1, nodes)))))
        parents = torch.tensor(trees, dtype=torch.int32).view(requests, nodes)
        return nsa.Batch.verify(table, prefix_lens, nodes, parents=parents, rows=rows), nodes
    new_lens = draw(each(st.integers(0, 12) if kind == "extend" else st.sampled_from([1, 1, 0, 19])))
    num_tokens = sum(new_lens) + draw(st.sampled_from([0, 0, 3]))
    batch = nsa.Batch.extend(table, prefix_lens, place(new_lens), rows=rows, num_tokens=num_tokens)
    return unseen(batch) if on_device else batch, 1


def draw_parts(draw, batch, together, depth):
    at = draw(st.none() | st.integers(0, batch.num_tokens // together).map(lambda count: count * together))
    with no_waiting():
        halves = batch.split(at)
    assert at in (None, halves[0].num_tokens)
    again = [depth > 1 and draw(st.booleans()) for _ in halves]
    return [
        part
        for half, splits in zip(halves, again, strict=True)
        for part in (draw_parts(draw, half, together, depth - 1) if splits else [half])
    ]


def test_any_cut_of_any_batch_joins_to_the_whole(device, kernels):
    examples = 8 if is_interpreted(kernels) else 40 if ON_GPU and kernels == "reference" else 150
    phases = [Phase.generate, Phase.shrink] if kernels == "reference" else [Phase.generate]

    @settings(
        max_examples=examples, derandomize=True, deadline=None, phases=phases, suppress_health_check=list(HealthCheck)
    )
    @given(st.data())
    def joins(data):
        batch, together = draw_batch(data.draw, device)
        assert_parts_equal_whole(batch, draw_parts(data.draw, batch, together, depth=2), device, kernels)

    joins()
