"""The planner, on seeded random batches: each token's facts, the schedule of scoring, and capacity."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from support.properties import for_all

import portable_nsa as nsa
from portable_nsa.conformance.cases.plan import check_plan
from portable_nsa.conformance.scene import Scene
from portable_nsa.conformance.spec import Setup, Step
from portable_nsa.contract.schedule import SCORE_TILE

ROWS, CAPACITY = 7, 768


def draw_step(draw, trees, longest):
    requests = draw(st.sampled_from([3, 1, 2, 5, ROWS, 0]))
    each = functools.partial(st.lists, min_size=requests, max_size=requests)
    prefixes = draw(each(st.integers(0, longest) | st.sampled_from([-1, -5, 63, 255, 256, 511, longest])))
    rows = draw(st.none() | st.permutations(range(ROWS)).map(lambda order: order[:requests]))
    if trees:
        nodes = draw(st.integers(1, 9))
        tree = st.tuples(st.just(-1), *(st.integers(0, node - 1) for node in range(1, nodes)))
        return Step(prefixes, nodes, draw(st.lists(tree, min_size=requests or 1, max_size=requests or 1)), rows)
    if draw(st.booleans()):
        return Step(prefixes, draw(st.integers(1, 9)), rows=rows)
    return Step(prefixes, draw(each(st.integers(0, 20))), rows=rows, spare_tokens=draw(st.integers(0, 3)))


def draw_scene(draw, subject):
    """Every row of the table has all its pages."""
    setup = Setup(
        latent=None,
        index="plain",
        index_dim=4,
        index_heads=draw(st.sampled_from([32, 128])),
        capacity=CAPACITY,
        page_size=draw(st.sampled_from([64, 1, 48])),
        table_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        batch_invariant=draw(st.booleans()),
        workspace_bytes=draw(st.sampled_from([256 << 20, 40 << 10, 12 << 10, 5 << 10, 4 * CAPACITY])),
    )
    return Scene(subject, setup, Step([0] * ROWS, CAPACITY))


def check_schedule(tokens):
    """Each token that selects has room for its scores, in one pass, apart from every other token's."""
    shape, schedule = tokens.limits, tokens.limits.schedule
    assert 4 * schedule.scratch <= max(shape.workspace_bytes, 4 * shape.capacity + 4 * SCORE_TILE)
    firsts, grouped = tokens.pass_tokens.tolist(), set()
    for token, size in enumerate(tokens.group_sizes.tolist()):
        members = set(range(token, token + size))
        assert size <= schedule.group and not members & grouped
        assert len({int(tokens.rows[member]) for member in members}) <= 1
        grouped |= members
    assert all(firsts[shape.passes(rows)] >= rows for rows in range(1, shape.max_tokens + 2))
    taken = set()
    for token in (tokens.visible > shape.topk).nonzero().flatten().tolist():
        (pass_index,) = [index for index in range(schedule.passes) if firsts[index] <= token < firsts[index + 1]]
        tiles, offset = int(tokens.tile_stops[token] - tokens.tile_starts[token]), int(tokens.score_offsets[token])
        assert token in grouped and tiles * SCORE_TILE >= tokens.visible[token]
        assert 0 <= offset <= schedule.scratch // SCORE_TILE - tiles
        own = {(pass_index, offset + tile) for tile in range(tiles)}
        assert not own & taken
        taken |= own


def test_an_updated_plan_holds_only_its_last_batch(device, kernels):
    def check(draw, subject):
        scene, trees = draw_scene(draw, subject), draw(st.booleans())
        steps = [draw_step(draw, trees, CAPACITY - 20) for _ in range(3)]
        limits = {"max_requests": ROWS, "max_tokens": max(step.num_tokens for step in steps)}
        plan = scene.attn.plan(scene.batch(steps[0]), **limits)
        addresses = plan.slots.data_ptr(), plan.positions.data_ptr()
        for step in steps[1:]:
            batch = scene.batch(step, on_device=draw(st.booleans()))
            plan.update(batch)
            check_plan(scene, step, batch, plan)
            check_schedule(plan._tokens)
            assert (plan.slots.data_ptr(), plan.positions.data_ptr()) == addresses
        plan.check()

    for_all(check, device, kernels, examples=150, slow_examples=25)


def test_the_host_and_the_device_agree_on_what_outruns_the_table(device, kernels):
    def check(draw, subject):
        scene, step = draw_scene(draw, subject), draw_step(draw, draw(st.booleans()), CAPACITY - 3)
        needed = max((prefix + new for _, prefix, new, _ in step.requests() if prefix >= 0 and new), default=0)
        batch = scene.batch(step, on_device=True)
        plan = scene.attn.plan(batch)
        check_plan(scene, step, batch, plan)
        check_schedule(plan._tokens)
        for verdict in (plan.check, lambda: scene.plan(step)):
            if needed <= CAPACITY:
                verdict()
                continue
            with pytest.raises(nsa.CapacityError, match=f"needs {needed} positions"):
                verdict()

    for_all(check, device, kernels, examples=150, slow_examples=25)


def test_a_refused_update_leaves_the_plan_as_it_was(device, kernels):
    table = torch.tensor([[2, 0], [1, 3]], device=device)
    attn = nsa.SparseAttention(Setup().config, device=device, kernels=kernels)
    plan = attn.plan(nsa.Batch.verify(table, [63, 5], 2))
    with pytest.raises(nsa.CapacityError, match="request 1 needs 129 positions, a width of 3"):
        plan.update(nsa.Batch.verify(table, [0, 127], 2))
    assert (plan.slots.tolist(), plan.positions.tolist()) == ([191, 0, 69, 70], [63, 64, 5, 6])
    plan.check()


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
def test_lengths_and_rows_may_be_numpy_arrays(device, dtype):
    table = torch.tensor([[2], [1], [0]], device=device)
    prefixes, new, rows = np.array([[7, 1, 2], [0, 4, 0], [9, 2, 1]], dtype).T
    plan = nsa.SparseAttention(Setup().config, device=device).plan(nsa.Batch.extend(table, prefixes, new, rows=rows))
    assert plan.slots.tolist() == [7, 128, 129, 130, 131, 73, 74]


@pytest.mark.parametrize(
    ("context", "drafts", "page_size", "width"),
    [(202752, 4, 64, 3169), (202752, 4, 1, 202761), (63, 0, 64, 1), (64, 0, 64, 2), (55, 4, 64, 1), (56, 4, 64, 2)],
)
def test_table_width_leaves_room_for_two_steps_of_drafts(context, drafts, page_size, width):
    assert nsa.table_width(context, num_draft_tokens=drafts, page_size=page_size) == width


def planned(index_heads, batch, batch_invariant=False, **limits):
    config = nsa.Config(heads=8, index_heads=index_heads, scale=1.0, topk=16)
    return nsa.SparseAttention(config, device="cpu", batch_invariant=batch_invariant).plan(batch, **limits)._tokens


@pytest.mark.parametrize(
    ("index_heads", "drafts", "options", "group"),
    [
        (64, 5, {}, 3),
        (64, 6, {}, 3),
        (64, 6, {"max_requests": 8, "max_tokens": 48}, 3),
        (64, 7, {}, 4),
        (64, 6, {"batch_invariant": True}, 4),
        (64, 4, {"max_tokens": 12}, 4),
        (32, 6, {}, 6),
        (32, 10, {}, 8),
    ],
)
def test_drafts_that_need_two_groups_get_even_ones(index_heads, drafts, options, group):
    batch = nsa.Batch.verify(torch.zeros(2, 1, dtype=torch.int32), [0, 0], drafts)
    assert planned(index_heads, batch, **options).limits.schedule.group == group


@pytest.mark.parametrize(("new_lens", "groups"), [([4, 8, 4, 4], 5), ([8, 4], 3), ([10, 1], 4)])
def test_a_ragged_batch_reads_its_keys_as_few_times_as_can_be(new_lens, groups):
    batch = nsa.Batch.extend(torch.zeros(len(new_lens), 1, dtype=torch.int32), [20] * len(new_lens), new_lens)
    assert planned(64, batch).group_sizes.count_nonzero() == groups
