"""The extended models' calls: planted faults, refusals, caches, the self-check and torch.compile.

Their results are checked by the conformance cases under `models/`.
"""

import copy
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import portable_nsa as nsa
from portable_nsa import ops
from portable_nsa.cli import main
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.cases.model_scene import ModelScene
from portable_nsa.conformance.cases.models import SMALL
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.spec import Step
from portable_nsa.conformance.subject import Subject
from portable_nsa.devices import target
from portable_nsa.reference import provider
from portable_nsa.reference.compare import Mismatch
from portable_nsa.runtime import providers, selfcheck

RIGHT = provider.load(target.CPU)
SMALL_KERNELS = RIGHT["plan"].extensions
STEP = Step([201, 70], 4)


def scene_of(name, device="cpu", kernels="reference", **changes):
    device = torch.device(device)
    subject = Subject(device, dict.fromkeys(ops.OPERATIONS, kernels), torch.Generator(device).manual_seed(0), False)
    scene = ModelScene(subject, replace(SMALL[name], **changes), list(STEP.prefixes))
    return scene, scene.plans(scene.batches(STEP)), scene.inputs(STEP)


def installed(monkeypatch, name, kernels):
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(load=lambda target: kernels))
    return f"module:{name}"


def changed(name, change):
    """The reference's small kernel, given another call."""
    return {name: lambda call: getattr(SMALL_KERNELS, name)(change(call))}


def group_off_by_one(call, keys):
    SMALL_KERNELS.plan(call, keys)
    keys.stored.slots.copy_(torch.where(call.tokens.visible % keys.ratio == 1, call.tokens.slots // keys.ratio, -1))


def group_seen_early(call, keys):
    SMALL_KERNELS.plan(call, replace(keys, lag=keys.lag - 1))


def stale_ring(call):
    """It notes each token's position, and keeps the old values."""
    before = call.state[..., :-4].clone()
    SMALL_KERNELS.pool(call)
    call.state[..., :-4] = before


def newest_block_by_its_score(call):
    SMALL_KERNELS.rank(call)
    call.picking.scores.nan_to_num_(posinf=-1e9, neginf=-torch.inf)


PLANTED = {
    "group_off_by_one": ("v4-ratio-4-mixed", {"plan": group_off_by_one}),
    "key_off_by_one": ("glm-5.3-flash-mixed", {"plan": group_off_by_one}),
    "group_seen_early": ("v4-ratio-4-mixed", {"plan": group_seen_early}),
    "stale_ring": ("v4-ratio-4-pool", {"pool": stale_ring}),
    "no_bias": ("glm-5.3-flash-pool", changed("pool", lambda call: replace(call, bias=None))),
    "window_one_short": ("v4-ratio-4-mixed", changed("expand", lambda call: replace(call, local=call.local - 1))),
    "first_pick_dropped": ("longcat-mixed", changed("expand", lambda call: replace(call, initial=call.initial - 1))),
    "own_group_dropped": ("hy4-flash-mixed", changed("expand", lambda call: replace(call, local=0))),
    "forced_keys_scored": ("longcat-mixed", changed("mask", lambda call: replace(call, first=0))),
    "candidates_ignored": ("v4.1-blocks-mixed", changed("mask", lambda call: replace(call, within=None))),
    "newest_block_dropped": ("v4.1-blocks-mixed", {"rank": newest_block_by_its_score}),
    "sink_dropped": ("v4-ratio-128-mixed", changed("join", lambda call: replace(call, sink=None))),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught_by_conformance_and_by_the_self_check(fault, monkeypatch):
    case, wrong = PLANTED[fault]
    planner = replace(RIGHT["plan"], extensions=SMALL_KERNELS._replace(**wrong))
    with pytest.raises(Mismatch):
        execute(CASES[f"models/{case}"], "cpu", installed(monkeypatch, fault, {"plan": planner}))
    config = selfcheck.model("plan", nsa.Config.preset("deepseek-v4"))
    assert "differ from the reference's" in selfcheck.failure("plan", planner, target.CPU, config, torch.device("cpu"))


@pytest.mark.parametrize("case", ["v4-ratio-4-mixed", "glm-5.3-flash-mixed"])
def test_a_kernel_that_replaces_its_output_serves_with_and_without_a_window(case, monkeypatch):
    @ops.reads("derived", "may_replace_out")
    def run(call):
        if call.may_replace_out:
            call.out = call.out.fill_(torch.nan).clone()
        RIGHT["attend"].run(call)

    execute(CASES[f"models/{case}"], "cpu", installed(monkeypatch, "replacing", {"attend": ops.Kernel(run)}))


def test_the_triton_kernels_pass_the_self_check(device):
    card = target.of(device)
    planner = providers.load(providers.find("portable"), card)["plan"]
    assert selfcheck.failure("plan", planner, card, selfcheck.model("plan", SMALL["longcat"].config), device) is None


@pytest.mark.parametrize("operation", ["plan", "store", "score", "topk", "attend"])
def test_an_outside_provider_gets_no_call_that_it_could_misread(operation, monkeypatch):
    def run(call):
        return RIGHT[operation].run(call)

    case = CASES["models/v4-ratio-4-mixed"]
    with pytest.raises(nsa.UnsupportedError, match=r"does not serve stride=4, window=24|does not read derived"):
        execute(case, "cpu", installed(monkeypatch, f"older_{operation}", {operation: ops.Kernel(run)}))
    kernel = ops.Kernel(ops.reads("derived")(run), extensions=SMALL_KERNELS)
    execute(case, "cpu", installed(monkeypatch, f"newer_{operation}", {operation: kernel}))


@pytest.mark.parametrize("name", SMALL)
def test_trees_are_refused_by_name(name):
    attn = nsa.SparseAttention(SMALL[name].config, device="cpu")
    with pytest.raises(nsa.UnsupportedError, match=r"parents: a tree of drafts cannot be verified with \w+=\d"):
        attn.plan(nsa.Batch.verify(torch.zeros(1, 1, dtype=torch.int32), [0], 3, parents=[-1, 0, 0], page_size=256))


def test_a_state_too_small_for_the_drafts_is_refused_before_it_is_written():
    scene, plans, inputs = scene_of("v4-ratio-4", drafts=3)
    before = scene.state.clone()
    with pytest.raises(nsa.CapacityError, match=r"ring of at least 10 entries, got 9.*num_draft_tokens=4"):
        scene.pool(plans.main, inputs)
    assert torch.equal(scene.state, before)


V4, GLM = SMALL["v4-ratio-4"].config, SMALL["glm-5.3-flash"].config
NO_PICKS = torch.full((8, 16), -1, dtype=torch.int32)


def other_plan(scene, config, page_size=256):
    return nsa.SparseAttention(config, device="cpu").plan(
        nsa.Batch.verify(scene.tables[0], [0, 0], 4, page_size=page_size)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, p, i: s.attn.attend(p, s.cache, i.q, NO_PICKS), "window: expected the cache of the last 24"),
        (lambda s, p, i: s.attn.attend(p, s.cache, i.q, None, window=s.window), "picks: expected"),
        (
            lambda s, p, i: s.attn.attend(p, s.cache, i.q, NO_PICKS, window=s.cache),
            "window: expected a cache of its own",
        ),
        (lambda s, p, i: s.attn.attend(p, s.cache, i.q, NO_PICKS, window=copy.copy(s.cache)), "a row for each token"),
        (lambda s, p, i: s.attn.attend(p, s.window, i.q, NO_PICKS, window=s.cache), "cache: .*stride=4, got 1"),
        (lambda s, p, i: s.attn.attend(p, s.cache, i.q, NO_PICKS, window=24), "window: expected a Cache, or a"),
        (
            lambda s, p, i: s.attn.attend(p, s.cache, i.q, NO_PICKS, window=(other_plan(s, GLM), s.window)),
            "window: expected a plan made for window=24",
        ),
        (
            lambda s, p, i: s.attn(p, s.cache, i.q, i.latent, i.index_q, i.index_k, i.index_weights),
            "calls of their own",
        ),
        (
            lambda s, p, i: s.attn.select(p, s.cache, i.index_q, i.index_weights, within=NO_PICKS),
            "within: needs a Config",
        ),
        (
            lambda s, p, i: s.attn.store(other_plan(s, replace(V4, stride=2)), s.cache, i.latent, None),
            "plan: .*stride=4",
        ),
        (lambda s, p, i: s.attn.store(p, s.window, i.window, i.index_k), "index_k: needs cache.index"),
        (lambda s, p, i: s.attn.pool(p, s.state, i.values, i.gates[:, :8]), r"gates: expected .*\[8, 16\]"),
        (
            lambda s, p, i: s.attn.pool(p, s.state[:1], i.values, i.gates),
            "state: expected a row for each of the table's 2",
        ),
        (lambda s, p, i: s.attn.pool(p, s.state, i.values[:7], i.gates[:7]), "values: expected a row for each of 8"),
        (lambda s, p, i: s.attn.pool(p, s.state, i.values, i.gates, s.bias[:2]), r"bias: expected .*\[4, 16\]"),
        (lambda s, p, i: s.attn.pool(other_plan(s, GLM), s.state, i.values, i.gates), "plan: expected one made for"),
        (lambda s, p, i: other_plan(s, V4, page_size=1), "page_size: expected a multiple of 4"),
        (
            lambda s, p, i: nsa.Cache.allocate(replace(V4, stride=128), 1, device="cpu"),
            "page_size: .* of 128, .* got 64",
        ),
        (lambda s, p, i: s.cache.move([3], [6]), "dst_slots: expected each to have its source's place in a group of 4"),
        (lambda s, p, i: s.window.copy_from(s.cache, [3], [3]), "source: expected this cache's stride of 1, got 4"),
    ],
)
def test_a_bad_call_is_named_and_writes_nothing(call, message):
    scene, plans, inputs = scene_of("v4-ratio-4")
    tensors = scene.cache.latent, scene.cache.index, scene.window.latent, scene.state
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises(nsa.InputError, match=message):
        call(scene, plans.main, inputs)
    assert all(map(torch.equal, tensors, before))


def test_a_model_without_these_rules_refuses_their_arguments_and_objects():
    scene, plans, inputs = scene_of("glm-5.3-flash")
    attn = nsa.SparseAttention(replace(GLM, pool=1), device="cpu")
    plan, cache = attn.plan(scene.batches(STEP)[0]), nsa.Cache.allocate(attn.config, 4, page_size=256, device="cpu")
    for message, call in {
        "plan: expected one made for pool=1": lambda: attn.store(plans.main, cache, inputs.latent, None),
        "cache: expected one made for pool=1": lambda: attn.store(plan, scene.cache, inputs.latent, None),
        "window: expected None": lambda: attn.attend(plan, cache, inputs.q, NO_PICKS, window=cache),
        "blocks_out: needs": lambda: attn.select(
            plan, cache, inputs.index_q, inputs.index_weights, blocks_out=NO_PICKS
        ),
        "nothing is pooled": lambda: attn.pool(plan, scene.state, inputs.values, inputs.gates),
    }.items():
        with pytest.raises(nsa.InputError, match=message):
            call()


def test_one_call_is_the_three_and_a_refused_one_stores_nothing():
    scene, plans, i = scene_of("glm-5.3-flash")
    before, layer = scene.cache.latent.clone(), (i.latent, i.index_q, i.index_k, i.index_weights)
    with pytest.raises(nsa.InputError, match="q: expected"):
        scene.attn(plans.main, scene.cache, i.q[:, :1], *layer)
    assert torch.equal(scene.cache.latent, before)
    out = torch.compile(scene.attn, fullgraph=True, backend="aot_eager")(
        plans.main, scene.cache, i.q, *layer, sink=scene.sink
    )
    assert torch.equal(out, scene.run(plans, i)["out"])


def test_a_group_of_ranks_is_refused_by_name():
    scene, plans, i = scene_of("glm-5.3-flash")
    with pytest.raises(nsa.UnsupportedError, match="group: ranks share only"):
        scene.attn.select(plans.main, scene.cache, i.index_q, i.index_weights, group=object())


def test_results_go_where_the_caller_wants_them(device):
    scene, plans, i = scene_of("v4.1-blocks", device, "auto")
    attn, step, expected = scene.attn, (plans.main, scene.cache), scene.run(plans, i)
    picks, blocks = (expected[name].new_zeros(expected[name].shape[::-1]).T for name in ("picks", "blocks"))
    attn.select(*step, i.index_q, i.index_weights, blocks_out=blocks)
    assert attn.select(*step, i.later_index_q, i.index_weights, within=blocks, out=picks) is picks
    assert attn.attend(*step, i.q, picks, window=scene.window, sink=scene.sink, out=i.q) is i.q
    assert torch.equal(blocks, expected["blocks"]) and torch.equal(i.q, expected["out"])


@pytest.mark.parametrize("name", SMALL)
def test_an_empty_step_warming_and_explaining_write_nothing(name):
    scene, plans, i = scene_of(name, window_table=True)
    before, selects = scene.cache.latent.clone(), scene.config.topk > 0
    window = scene.window and ((plans.window, scene.window) if selects else scene.window)
    index = (i.index_q, i.index_k, i.index_weights) if selects else (None,) * 3
    scene.attn.warm(plans.main, scene.cache, i.q, i.latent, *index, window=window, sink=scene.sink)
    for rows in (0, 3):
        results = scene.run(scene.plans(scene.batches(Step([], []))), type(i)(*(each[:rows] for each in i)))
        assert len(results["out"]) == rows and not results["out"].any()
    assert torch.equal(scene.cache.latent, before)
    assert ("score: reference" in scene.attn.explain(plans.main, scene.cache)) == selects


@pytest.mark.parametrize("name", ["glm-5.3-flash", "v4-ratio-4"])
@pytest.mark.parametrize("way", ["move", "copy"])
def test_a_request_continues_from_slots_that_were_moved_or_copied(name, way):
    scene, _, _ = scene_of(name, window_table=True)
    slots, pages = torch.arange(256), scene.tables[0]
    old, new = int(pages[0, 0]), int(pages[0, 1])
    if way == "move":
        scene.cache.move(old * 256 + slots, new * 256 + slots)
    else:
        between = nsa.Cache.allocate(scene.config, 8, page_size=32, latent_format="plain", hadamard=False, device="cpu")
        between.copy_from(scene.cache, old * 256 + slots, slots)
        scene.cache.copy_from(between, slots, new * 256 + slots)
    pages[0, 0], scene.cache.latent[old], scene.cache.index[old] = new, 0, 0
    scene.step(STEP)


@pytest.mark.parametrize("name", ["glm-5.3-flash", "v4-ratio-128", "v4.1-blocks"])
def test_a_compiled_layer_gives_the_eager_bits(name):
    (scene, plans, inputs), (twin, twins_plans, _) = (scene_of(name, window_table=True) for _ in range(2))
    torch._dynamo.reset()
    got = torch.compile(twin.run, fullgraph=True, backend="aot_eager")(twins_plans, inputs)
    for key, expected in scene.run(plans, inputs).items():
        assert torch.equal(got[key], expected), key
    assert torch.equal(twin.cache.latent, scene.cache.latent)
    assert scene.state is None or torch.equal(twin.state, scene.state)


SMALL_V4 = {"model_type": "deepseek_v4", "num_attention_heads": 2, "head_dim": 128, "sliding_window": 8}
SMALL_V4 |= {"index_topk": 8, "index_n_heads": 4, "index_head_dim": 32, "num_hidden_layers": 1, "compress_ratios": [4]}
SMALL_V41 = SMALL_V4 | {"compress_ratios": [1], "kv_source_layer_ids": [0], "index_source_layer_ids": [0]}
SMALL_V41 |= {"candidate_source_layer_id": 0, "candidate_topk_blocks": 4, "candidate_block_size": 8}
SMALL_FLASH = {key: SMALL_V4[key] for key in SMALL_V4 if key.startswith(("index", "num"))} | {"index_kpool": 4}
SMALL_FLASH |= {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 0}


def run_job(model, folder, *options):
    (folder / "config.json").write_text(json.dumps(model))
    return main(["run", "--model", str(folder), "--context", "90", "--requests", "3", "--new-tokens", "16", *options])


@pytest.mark.parametrize("model", [SMALL_FLASH, SMALL_V4, SMALL_V41], ids=["glm-5.3-flash", "v4", "v4.1"])
def test_run_serves_and_audits_these_models(model, tmp_path, capsys):
    assert run_job(model, tmp_path, "--tbo") == 0
    assert "PASSED" in capsys.readouterr().out
    assert run_job(model, tmp_path, "--tree") != 0
    assert "verifies only chains" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "fault"), [(SMALL_V4, "stale_ring"), (SMALL_FLASH, "key_off_by_one"), (SMALL_V41, "candidates_ignored")]
)
def test_run_fails_for_a_planted_fault(model, fault, tmp_path, capsys, monkeypatch):
    planner = replace(RIGHT["plan"], extensions=SMALL_KERNELS._replace(**PLANTED[fault][1]))
    kernels = f"reference,plan={installed(monkeypatch, f'run_{fault}', {'plan': planner})}"
    assert run_job(model, tmp_path, "--device", "cpu", "--kernels", kernels) == 1
    assert "FAILED" in capsys.readouterr().out
