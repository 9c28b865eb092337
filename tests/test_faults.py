"""What only the device can see reaches the caller by itself, and what is fixed cannot be changed unnoticed."""

import copy
import gc
import itertools
import random
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from support.stepping import CONFIG, captured, clone, history, layer_inputs, no_waiting, same_bytes

import portable_nsa as nsa
from portable_nsa.inputs import overlaps

NAN, INF = torch.nan, torch.inf
TREE = [-1, 0, 0, 2]


def settle(device):
    """Lets the step finish, as fetching its tokens would. The library is not told."""
    torch.get_device_module(device).synchronize()


def outrun(device, kernels):
    """A layer in which the request in row 1 needs a page that its table does not have."""
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    table = torch.tensor([[1, 2], [0, -1]], device=device)
    plan = attn.plan(nsa.Batch.verify(table, [5, 62], 4))
    attn(plan, nsa.Cache.allocate(CONFIG, 3, device=device), *layer_inputs(8, device, 0))
    settle(device)
    return attn, plan, nsa.Batch.decode(table, [9])


@pytest.mark.parametrize("way", ["plan", "update", "check", "another plan"])
def test_the_next_step_raises_a_fault_once_and_without_waiting(device, kernels, way):
    attn, plan, healthy = outrun(device, kernels)
    step = {
        "plan": lambda: attn.plan(healthy),
        "update": lambda: plan.update(healthy),
        "check": lambda: plan.check(wait=False),
        "another plan": lambda: attn.plan(nsa.Batch.decode(torch.zeros(1, 9, dtype=torch.int32, device=device), [0])),
    }[way]
    slots = plan.slots.clone()
    with no_waiting(kernels), pytest.raises(nsa.CapacityError, match="row 1 uses an entry that is outside") as raised:
        step()
    assert raised.value.row == 1 and torch.equal(plan.slots, slots)
    step()


def test_a_fault_outlives_its_plan_and_stays_with_its_attention(device, kernels):
    attn, plan, healthy = outrun(device, kernels)
    del plan
    gc.collect()
    for other in (nsa.SparseAttention(CONFIG, device=device, kernels=kernels), copy.deepcopy(attn)):
        other.plan(healthy).check()
    with pytest.raises(nsa.CapacityError, match="row 1"):
        attn.plan(healthy)


@pytest.mark.parametrize("stage", ["store", "select", "attend"])
def test_each_stage_names_the_row_whose_page_is_outside_the_cache(device, kernels, stage):
    table, cache = history(3, CONFIG.topk + 128, device)
    table[2, (CONFIG.topk + 70) // 64 if stage == "store" else 0] = cache.num_slots // 64
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    plan = attn.plan(nsa.Batch.decode(table, [CONFIG.topk + 70] * 2, rows=[2, 0]))
    q, latent, index_q, index_k, weights = layer_inputs(2, device, 0)
    plan.check()
    picks = torch.zeros(2, 1, dtype=torch.int32, device=device)
    getattr(attn, stage)(
        plan, cache, *{"store": (latent, index_k), "select": (index_q, weights), "attend": (q, picks)}[stage]
    )
    with pytest.raises(nsa.CapacityError, match="row 2 uses") as raised:
        plan.check()
    assert raised.value.row == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_capture_is_not_broken_by_a_fault_and_a_replay_reports_its_own(device):
    _, plan, _ = outrun(device, "native")
    prefixes, graph = torch.tensor([5], device=device), torch.cuda.CUDAGraph()
    batch = nsa.Batch.verify(plan._tokens.table, prefixes, 4)
    with pytest.raises(nsa.CapacityError):
        plan.update(batch)
    plan.update(batch)
    plan.update(nsa.Batch.verify(plan._tokens.table, [5, 62], 4))
    with torch.cuda.graph(graph):
        plan.update(batch)
        plan.check(wait=False)
    with pytest.raises(nsa.CapacityError, match="row 1"):
        plan.check(wait=False)
    prefixes.fill_(126)
    graph.replay()
    settle(device)
    with pytest.raises(nsa.CapacityError, match="row 0 needs 130 positions"):
        plan.check(wait=False)


@pytest.mark.parametrize("junk", [NAN, -INF])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 3, "top_p": 0.9}])
def test_a_row_without_a_distribution_ends_the_result_and_is_a_fault(device, kernels, junk, sampling):
    logits = torch.eye(8, device=device)[[0, 0, 5]].log().repeat(4, 1, 1)
    logits[0, 0], logits[1, 1], logits[3, 2] = junk, junk, junk  # the last is never reached
    drafts = [[7, 0, 0]] * 3 + [[7, 0, 3]]
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    plan = attn.plan(nsa.Batch.verify(torch.arange(9, device=device)[:, None], [3] * 4, 3, rows=[6, 6, 2, 8]))
    for given in (None, plan):
        plan.check()
        result = nsa.accept(drafts, logits, plan=given, kernels=kernels, **sampling)
        assert result.tokens.tolist() == [[-1, -1, -1], [0, -1, -1], [0, 0, 5], [0, 0, -1]]
        assert result.path.tolist() == [[-1, -1, -1], [0, -1, -1], [0, 1, 2], [0, 1, -1]]
        assert result.counts.tolist() == [0, 1, 3, 2]
    with pytest.raises(nsa.InputError, match="target_logits: the request in row 6 has a row with nothing but NaN"):
        plan.check()
    nsa.accept(drafts, logits, plan=plan, max_new=[0, 1, 9, 9], kernels=kernels, **sampling)
    plan.check()  # a row past the budget is not used


def test_a_plan_keeps_alive_what_a_captured_update_reads(device, kernels, monkeypatch):
    table, prefixes = torch.arange(2, device=device)[None], torch.tensor([9], device=device)
    batch = nsa.Batch.verify(table, prefixes, 4, parents=[-1, 0, 0, 1])
    plan = nsa.SparseAttention(CONFIG, device=device, kernels=kernels).plan(batch)
    parents, is_graph = weakref.ref(batch._parents), device.type == "cuda" and kernels != "reference"
    with monkeypatch.context() as patch:
        if not is_graph:
            patch.setattr("portable_nsa.plan.capturing", lambda _: True)
        replay = captured(lambda: plan.update(batch), kernels)
        replay()
    plan.update(nsa.Batch.verify(table, prefixes, 4, parents=[-1, 0, 1, 2]))
    batch = None
    gc.collect()
    assert parents() is not None
    if is_graph:
        reused = [torch.full((4,), 99, device=device) for _ in range(64)]
        replay()
        assert plan.positions.tolist() == [9, 10, 10, 11] and reused


@pytest.mark.parametrize("change", ["resize_", "set_", "narrow"])
def test_a_table_that_was_changed_in_place_is_refused(device, kernels, change):
    table, cache = history(2, 128, device)
    attn, inputs = nsa.SparseAttention(CONFIG, device=device, kernels=kernels), layer_inputs(1, device, 0)
    batch = nsa.Batch.decode(table, [3])
    plan = attn.plan(batch)
    attn(plan, cache, *inputs)
    table.set_(table.clone()) if change == "set_" else table.resize_(*((4096, 64) if change == "resize_" else (1, 1)))
    with pytest.raises(nsa.InputError, match="table"):
        plan.update(batch)
    if change != "narrow":
        with pytest.raises(nsa.InputError, match="table: it has moved"):
            attn(plan, cache, *inputs)


def test_lengths_and_caches_that_were_changed_in_place_are_refused(device, kernels):
    table, cache = history(2, 128, device)
    attn, inputs = nsa.SparseAttention(CONFIG, device=device, kernels=kernels), layer_inputs(1, device, 0)
    prefixes = torch.tensor([3], device=device)
    batch = nsa.Batch.decode(table, prefixes, rows=[1])
    plan = attn.plan(batch, max_requests=4, max_tokens=4)
    attn(plan, cache, *inputs)
    prefixes.resize_(2)
    with pytest.raises(nsa.InputError, match="prefix_lens: expected 1 values"):
        plan.update(batch)
    cache.index.data = cache.index.clone()
    with pytest.raises(nsa.InputError, match="its index tensor"):
        attn(plan, cache, *inputs)


def test_fixed_attributes_cannot_be_assigned():
    attn, cache = nsa.SparseAttention(CONFIG, device="cpu"), nsa.Cache.allocate(CONFIG, 1, device="cpu")
    for owner, names in ((attn, "config device"), (cache, "config device page_size num_slots latent index")):
        for name in names.split():
            with pytest.raises(AttributeError, match=name):
                setattr(owner, name, nsa.Config.preset("deepseek-v3.2"))


def test_a_plan_can_take_its_own_positions_as_prefixes(device, kernels):
    table = torch.arange(700, device=device)[:, None]
    plan = nsa.SparseAttention(CONFIG, device=device, kernels=kernels).plan(
        nsa.Batch.decode(table, [request % 50 for request in range(700)]), max_tokens=1400
    )
    plan.update(nsa.Batch.verify(table, plan.positions[:700], 2))
    assert plan.positions.tolist() == [request % 50 + node for request in range(700) for node in range(2)]


def test_overlap_is_judged_exactly():
    memory, rng, verdicts = torch.zeros(256, dtype=torch.int16), random.Random(0), set()

    def view():
        sizes, strides = ([rng.randrange(top) for _ in range(3)] for top in (5, 14))
        tensor = rng.choice([memory, memory.view(torch.uint8)]).as_strided(sizes, strides, rng.randrange(24))
        starts = [sum(i * s for i, s in zip(at, strides, strict=True)) for at in itertools.product(*map(range, sizes))]
        size = tensor.itemsize
        return tensor, [(tensor.storage_offset() + start) * size + byte for start in starts for byte in range(size)]

    for _ in range(3000):
        (first, own), (second, other) = view(), view()
        expected = len(set(own)) < len(own), bool(set(own) & set(other))
        assert (overlaps.with_itself(first), overlaps.between(first, second)) == expected
        verdicts.add(expected)
    assert len(verdicts) == 4


def test_an_out_that_overlaps_is_refused_and_one_that_only_interleaves_is_not(device, kernels):
    table, cache = history(1, 128, device, latent_format="plain")
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    plan, heads = attn.plan(nsa.Batch.verify(table, [9], 2)), CONFIG.heads
    q, _, index_q, _, weights = layer_inputs(2, device, 0)
    picks = attn.select(plan, cache, index_q, weights)
    expected, fused = attn.attend(plan, cache, q, picks), torch.cat([q, q], dim=2)
    for start in (576, 0):  # beside the queries, and exactly on them
        assert torch.equal(
            attn.attend(plan, cache, fused[..., :576], picks, out=fused[..., start : start + 512]), expected
        )
    for out, cause in (
        (expected.as_strided((2, heads, 512), (512, 512, 1)), "do not overlap"),
        (fused[..., 8:520], "that q uses"),
        (fused[..., 568:1080], "that q's rotary part uses"),
        (cache.latent[0, : 2 * heads, :512].unflatten(0, (2, heads)), "that cache.latent uses"),
    ):
        with pytest.raises(nsa.InputError, match=cause):
            attn.attend(plan, cache, fused[..., :576], picks, out=out)
    with pytest.raises(nsa.InputError, match="that index_weights uses"):
        attn.select(plan, cache, index_q, picks.view(torch.float32)[:, : CONFIG.index_heads], out=picks)
    with pytest.raises(nsa.InputError, match="index: expected memory of its own"):
        formats = {"latent_format": "plain", "index_format": "plain", "hadamard": False}
        nsa.Cache.wrap(CONFIG, cache.latent, cache.latent[..., :128], page_size=64, **formats)


def test_rows_of_the_cache_itself_are_read_before_any_is_written(device, kernels):
    table, cache = history(1, 256, device, 256, latent_format="plain")
    attn, before = nsa.SparseAttention(CONFIG, device=device, kernels=kernels), cache.latent.clone()
    plan = attn.plan(nsa.Batch.extend(table, [1], [250], page_size=256))
    attn.store(plan, cache, before[0, 1:251], None)
    attn.store(plan, cache, cache.latent[0, :250], None)
    assert torch.equal(cache.latent[0, 1:251], before[0, :250])


def tree_step(device, kernels):
    table, cache = history(1, 128, device)
    attn, batch = (
        nsa.SparseAttention(CONFIG, device=device, kernels=kernels),
        nsa.Batch.verify(table, [9], 4, parents=TREE),
    )
    logits = torch.eye(8, device=device)[None, [2, 0, 3, 0]]
    return (
        attn,
        batch,
        attn.plan(batch),
        cache,
        lambda **tree: nsa.accept([[0, 1, 2, 3]], logits, kernels=kernels, **tree),
    )


@pytest.mark.parametrize("planned", [True, False])
def test_a_tree_is_committed_once_and_by_its_own_steps_result(device, kernels, planned):
    attn, batch, plan, cache, accept = tree_step(device, kernels)
    result, other_layer = accept(plan=plan) if planned else accept(parents=TREE), clone(cache)
    for each in (cache, other_layer):
        attn.commit(plan, each, result)
    for again in (result, SimpleNamespace(path=result.path.clone())):
        with pytest.raises(nsa.InputError, match="committed to it already"):
            attn.commit(plan, cache, again)
    plan.update(batch)
    for later in (plan, attn.plan(batch)):
        with pytest.raises(nsa.InputError, match="result: expected this step's"):
            attn.commit(later, cache, result)
    assert same_bytes(cache, other_layer)
    with torch.inference_mode():
        result.path.copy_(accept(plan=plan).path)  # as an engine refills a static buffer
    attn.commit(plan, cache, result)
    assert not same_bytes(cache, other_layer)


def test_a_step_that_stores_again_commits_again(device, kernels):
    attn, _, plan, cache, accept = tree_step(device, kernels)
    _, latent, _, index_k, _ = layer_inputs(4, device, 1)
    caches = []
    for _ in range(2):
        attn.store(plan, cache, latent, index_k)
        attn.commit(plan, cache, accept(plan=plan))
        caches.append(clone(cache))
    assert same_bytes(*caches) and torch.equal(
        cache.latent.flatten(0, 1)[plan.slots[2]], cache.latent.flatten(0, 1)[plan.slots[3]]
    )


@pytest.mark.parametrize("large", ["index_q", "index_k"])
def test_rotating_fp16_does_not_overflow(device, kernels, large):
    config = nsa.Config(heads=1, index_heads=1, scale=1.0, topk=1)
    attn = nsa.SparseAttention(config, device=device, kernels=kernels)
    cache = nsa.Cache.allocate(config, 1, dtype=torch.float16, device=device)
    plan = attn.plan(nsa.Batch.extend(torch.zeros(1, 1, dtype=torch.int32, device=device), [0], [4]))
    ones = torch.ones(4, 128, dtype=torch.float16, device=device)
    keys = ones * torch.tensor([1, 2, 8, 3], device=device)[:, None] * (6000 if large == "index_k" else 1)
    attn.store(plan, cache, None, keys)
    picks = attn.select(plan, cache, ones[:, None] * (6000 if large == "index_q" else 1), ones[:, :1])
    assert picks.flatten().tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize("picks", [1, 512])
def test_the_largest_fp16_value_survives_an_fp8_cache(device, kernels, picks):
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    cache = nsa.Cache.allocate(CONFIG, 1, dtype=torch.float16, device=device)
    plan = attn.plan(nsa.Batch.decode(torch.zeros(1, 1, dtype=torch.int32, device=device), [0]))
    latent = torch.full((1, 576), -65504, dtype=torch.float16, device=device)
    attn.store(plan, cache, latent, None)
    first = torch.zeros(1, picks, dtype=torch.int32, device=device)
    assert (attn.attend(plan, cache, latent.new_zeros(1, CONFIG.heads, 576), first) == -65504).all()


@pytest.mark.parametrize("rows", [1, 1.01, 1.99, 2, 3])
def test_a_small_workspace_takes_at_most_a_pass_a_token(rows):
    attn = nsa.SparseAttention(CONFIG, device="cpu", workspace_bytes=int(rows * 4 * 131072))
    plan = attn.plan(nsa.Batch.decode(torch.zeros(32, 2048, dtype=torch.int32), [131071] * 32))
    assert plan._tokens.limits.schedule.passes <= 32


def test_a_workspace_without_room_for_a_row_is_refused_at_once():
    attn, start = nsa.SparseAttention(CONFIG, device="cpu", workspace_bytes=1), time.process_time()
    with pytest.raises(nsa.CapacityError, match="workspace_bytes: expected at least 4194304"):
        attn.plan(nsa.Batch.extend(torch.zeros(1, 1 << 14, dtype=torch.int32), [0], [8192]))
    assert time.process_time() - start < 0.5
