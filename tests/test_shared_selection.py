"""`select(..., group=)` gives every rank the picks of one rank alone, and `reserved_units` narrows the launches.

As a program, this file is one rank of a gloo group on loopback.
"""

import dataclasses
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.stepping import CONFIG, ON_GPU, captured, history, is_interpreted, layer_inputs, no_waiting

import portable_nsa as nsa
from portable_nsa.devices import target
from portable_nsa.runtime import dispatch, sharing

K = CONFIG.topk
BATCHES = {
    "prefill": lambda table: nsa.Batch.extend(table, [K - 20], [70]),
    "mixed": lambda table: nsa.Batch.extend(table, [K, 2 * K, -1, 3, K + 9], [21, 1, 3, 0, 1], num_tokens=30),
    "decode": lambda table: nsa.Batch.decode(table, [2 * K, 5, K, -1, K + 30], rows=[4, 3, 2, 1, 0]),
    "one token": lambda table: nsa.Batch.decode(table, [2 * K]),
    "no tokens": lambda table: nsa.Batch.decode(table, []),
    "verify": lambda table: nsa.Batch.verify(table, [2 * K, K - 2, K + 7], 6),
    "trees": lambda table: nsa.Batch.verify(table, [2 * K, K - 2, K + 7], 5, parents=[-1, 0, 0, 1, 2]),
    "second half": lambda table: nsa.Batch.extend(table, [K, 2 * K], [30, 9]).split(at=13)[1],
}


def scene(device, kernels="auto"):
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels, batch_invariant=True)
    return attn, *history(5, 3 * K, device)


def queries(rows, device, seed=0):
    return layer_inputs(rows, device, seed)[2::2]


def one_rank(rank, ranks, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=120), ranks, rank)
    (attn, table, cache), everyone = scene("cpu"), dist.group.WORLD
    long_lived = attn.plan(BATCHES["decode"](table), max_tokens=80)
    for name, make in BATCHES.items():
        batch = make(table)
        if name != "trees":
            long_lived.update(batch)
        for plan in (attn.plan(batch), *([] if name == "trees" else [long_lived])):
            for layer, spare_rows in enumerate((0, 0, 3)):
                inputs = queries(batch.num_tokens + spare_rows, "cpu", layer)
                assert torch.equal(attn.select(plan, cache, *inputs, group=everyone), attn.select(plan, cache, *inputs))
            plan.check()
    pair, inputs = dist.new_group([0, 2]), queries(80, "cpu")
    if rank == 1:
        with pytest.raises(nsa.InputError, match="group: expected a process group that holds this rank"):
            attn.select(long_lived, cache, *inputs, group=pair)
    else:
        assert torch.equal(attn.select(long_lived, cache, *inputs, group=pair), attn.select(long_lived, cache, *inputs))
    dist.barrier()
    dist.destroy_process_group()


def test_gloo_ranks_get_the_picks_of_one_rank_alone(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment = os.environ | hidden | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, str(rank), "3", tmp_path / "meeting"] for rank in range(3)]
    ranks = [subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) for command in commands]
    errors = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 3, "\n".join(errors)


def in_turn(ranks, select):
    """What the last of several ranks gets, when one process plays each of them. And each rank's own picks."""
    sent = []

    def gather(everyones, own, group):
        sent.append(own)
        everyones[: len(sent) * len(own)] = torch.cat(sent)

    with mock.patch.object(dist, "all_gather_single", gather, create=True):
        for rank in range(ranks):
            picks = select(mock.Mock(dist.ProcessGroup, **{"rank.return_value": rank, "size.return_value": ranks}))
    return picks, sent


@pytest.mark.parametrize("name", BATCHES)
def test_every_kernel_selects_for_a_share(device, kernels, name):
    attn, table, cache = scene(device, kernels)
    plan = attn.plan(batch := BATCHES[name](table))
    inputs = queries(batch.num_tokens, device)
    alone = attn.select(plan, cache, *inputs)
    with no_waiting(kernels):
        ranks = 2 if is_interpreted(kernels) else 8
        picks, sent = in_turn(ranks, lambda group: attn.select(plan, cache, *inputs, group=group))
    assert torch.equal(picks, alone)
    assert sum(int((own >= 0).sum()) for own in sent) == (alone >= 0).sum()  # no token was selected for twice
    plan.check()


@pytest.mark.parametrize(
    ("prefixes", "new_lens"),
    [([0], [4096]), ([60000, 0], [512, 3584]), ([60000] * 8 + [3000] * 56, [1] * 64), ([60000, 500] * 32, [4] * 64)],
    ids=["causal", "long and short", "decode", "verify"],
)
def test_shares_cost_the_same(prefixes, new_lens):
    """Equal slices of the tokens would miss the mean by 87% or more in the first three."""
    attn = nsa.SparseAttention(CONFIG, device="cpu")
    table = torch.zeros(len(prefixes), 1024, dtype=torch.int32)
    plan = attn.plan(nsa.Batch.extend(table, prefixes, new_lens))
    shares = [sharing._make_share(attn._setting, plan, sum(new_lens), rank, 8).plan for rank in range(8)]
    tiles = torch.tensor([float(share._tokens.tile_stops.max()) for share in shares])
    assert tiles.max() <= 1.03 * plan._tokens.tile_stops.max() / 8
    assert {share._tokens.limits.schedule.group for share in shares} == {plan._tokens.limits.schedule.group}


@pytest.mark.parametrize(("new", "group"), [(6, 3), *(([tokens, 1, 1, 1, 1], 4) for tokens in (509, 700))])
def test_a_share_of_many_index_heads_keeps_its_steps_groups(new, group):
    attn = nsa.SparseAttention(dataclasses.replace(CONFIG, index_heads=64), device="cpu")
    make = nsa.Batch.verify if isinstance(new, int) else nsa.Batch.extend
    plan = attn.plan(batch := make(torch.zeros(5, 64, dtype=torch.int32), [900] * 5, new))
    share = sharing._make_share(attn._setting, plan, batch.num_tokens, 0, 2).plan
    assert share._tokens.limits.schedule.group == plan._tokens.limits.schedule.group == group


def test_a_share_tells_vendors_what_its_step_does(device):
    attn, table, _ = scene(device)
    memo = sharing._make_share(attn._setting, attn.plan(BATCHES["verify"](table)), 18, 0, 2).plan._tokens.memo
    assert memo.batch_invariant and memo.tokens_each == 6


def test_a_fault_spoils_one_token_and_waits_for_the_next_plan(device):
    attn, table, cache = scene(device)
    table[0, (K + 128) // 64] = -1
    plan = attn.plan(nsa.Batch.extend(table, [K // 64 * 64 + 120, K], [16, 9]))
    inputs = queries(25, device)
    picks, _ = in_turn(3, lambda group: attn.select(plan, cache, *inputs, group=group))
    assert torch.equal(picks, attn.select(plan, cache, *inputs)) and (picks[8:16] == -1).all()
    with pytest.raises(nsa.CapacityError, match="row 0"):
        plan.check()


def test_a_fault_that_only_a_share_meets_is_reported(device):
    attn, table, cache = scene(device)
    plan, inputs = attn.plan(nsa.Batch.decode(table, [K, 2 * K])), queries(2, device)
    table[1, 0] = 10**6
    in_turn(2, lambda group: attn.select(plan, cache, *inputs, group=group))
    with pytest.raises(nsa.CapacityError, match="row 1"):
        plan.check()


@pytest.fixture(scope="module")
def alone(device):
    """A group of one: NCCL's where there is a GPU."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield dist.group.WORLD
        dist.destroy_process_group()


@pytest.mark.parametrize("plans_inside", [False, True])
def test_graphs_follow_their_plan(device, alone, plans_inside):
    attn, table, cache = scene(device)
    prefixes, inputs = torch.tensor([-1, -1, -1], device=device), queries(12, device)
    plan = attn.plan(batch := nsa.Batch.verify(table, prefixes, 4))

    def layers():
        return [attn.select(plan, cache, *inputs, group=alone) for _ in range(2)]

    first = captured(lambda: (plan.update(batch) if plans_inside else None, layers())[1])
    second = captured(layers)
    for replay, lengths in ((first, [2 * K, 3, K]), (second, [K + 5, 2 * K, -1]), (first, [9, K, 2 * K])):
        prefixes.copy_(torch.tensor(lengths))
        if replay is second or not plans_inside:
            plan.update(batch)
        results = replay()
        expected = attn.select(attn.plan(batch), cache, *inputs)
        assert all(torch.equal(picks, expected) for picks in (*results, *layers()))


def test_a_step_makes_its_share_once(device, alone):
    attn, table, cache = scene(device)
    plan, inputs = attn.plan(batch := BATCHES["decode"](table)), queries(5, device)
    with mock.patch.object(sharing, "_make_share", side_effect=sharing._make_share) as made:
        for _ in range(2):
            plan.update(batch)
            captured(lambda: [attn.select(plan, cache, *inputs, group=alone) for _ in range(3)])()
    assert made.call_count == (4 if ON_GPU else 2)  # there, for the warm-up and for the capture


@pytest.mark.parametrize("strided", [False, True])
def test_out_and_torch_compile(device, alone, strided):
    attn, table, cache = scene(device)
    plan, inputs = attn.plan(BATCHES["verify"](table)), queries(20, device)
    out = torch.zeros(K, 20, dtype=torch.int32, device=device)
    out = out.T if strided else out.view(20, K)
    assert torch.compile(lambda: attn.select(plan, cache, *inputs, out=out, group=alone), backend="eager")() is out
    assert torch.equal(out, attn.select(plan, cache, *inputs))


def test_bad_arguments_are_refused_before_the_exchange(device):
    attn, table, cache = scene(device)
    plan, inputs = attn.plan(BATCHES["decode"](table)), queries(4, device)
    with pytest.raises(nsa.InputError, match="group: expected a process group"):
        attn.select(plan, cache, *inputs, group=[0, 1])
    with pytest.raises(nsa.InputError, match="index_q: expected a row for each of 5 tokens"):
        attn.select(plan, cache, *inputs, group=mock.Mock(dist.ProcessGroup))


def test_reserved_units_are_left_alone(device):
    whole, table, cache = scene(device, "native" if ON_GPU else "portable")
    units, options = target.of(device).units, {"device": device, "kernels": "native" if ON_GPU else "portable"}
    plan, inputs = whole.plan(BATCHES["decode"](table)), queries(5, device)
    narrow = nsa.SparseAttention(CONFIG, **options, batch_invariant=True, reserved_units=units // 2)
    with mock.patch.object(dispatch, "choose", side_effect=dispatch.choose) as choices:
        picks = narrow.select(plan, cache, *inputs)
    assert {call.args[2].target.units for call in choices.call_args_list} == {units - units // 2}
    assert torch.equal(picks, whole.select(plan, cache, *inputs))
    for wrong in (-1, units, 0.5):
        with pytest.raises(nsa.InputError, match="reserved_units"):
            nsa.SparseAttention(CONFIG, **options, reserved_units=wrong)


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
