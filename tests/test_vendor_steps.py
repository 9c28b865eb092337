"""The adapters' groups, prefill kernels and once-a-step work: over the real libraries on Hopper, or over stand-ins."""

import copy
import types
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support.vendors import LIBRARIES

import portable_nsa as nsa
from portable_nsa.backends.shared import vendor
from portable_nsa.conformance.scene import Scene
from portable_nsa.conformance.spec import BRANCHES, Setup, Step
from portable_nsa.conformance.subject import Subject
from portable_nsa.contract import memo
from portable_nsa.devices import target
from portable_nsa.ops import OPERATIONS
from portable_nsa.runtime import dispatch, providers

pytest.importorskip("triton")

# Its requests' rows are out of order, one is padding, and one starts below top-k.
PREFILL = Step([300, -1, 40], [70, 1, 36], rows=[2, 1, 0], spare_tokens=2)
SMALL = Setup(topk=64, hadamard=False)  # rotating is slow in the interpreter


@pytest.fixture
def libraries(device, forget, monkeypatch):
    """Each records its calls."""
    if device.type == "cpu":
        dispatch.operations("portable", target.CPU)  # prepares the interpreter
        monkeypatch.setattr(providers, "PROVIDERS", [provider._replace(serves=()) for provider in providers.PROVIDERS])
        monkeypatch.setenv("DG_JIT_USE_NVRTC", "1")  # so that the stand-in needs no nvcc
    elif torch.cuda.get_device_capability(device) != (9, 0) or torch.version.hip:
        pytest.skip("needs Hopper")
    found = {}
    for name in ("deep_gemm", "flash_mla"):
        library = LIBRARIES[name] if device.type == "cpu" else pytest.importorskip(name)
        functions = {key: value for key, value in vars(library).items() if callable(value) and key[0].islower()}
        found[name] = types.SimpleNamespace(**{key: _recorded(value) for key, value in functions.items()})
    monkeypatch.setattr(vendor, "library", found.__getitem__)
    return types.SimpleNamespace(**found)


def _recorded(function):
    return (
        mock.create_autospec(function, side_effect=function) if isinstance(function, types.FunctionType) else function
    )


def scene_of(device, setup, *steps):
    kernels = dict.fromkeys(OPERATIONS, "reference" if device.type == "cpu" else "native")
    kernels |= {"score": "deepgemm", "attend": "flashmla"}
    return Scene(Subject(device, kernels, torch.Generator(device).manual_seed(0), graph=False), setup, *steps)


def check_select(scene, step, plan, rows=None):
    inputs = scene.stored(step, rows)
    scene.check_picks(step, inputs, scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights))


@pytest.mark.parametrize(
    ("step", "setup", "size"),
    [
        (Step([300, 63], 4), SMALL, 2),
        (Step([300, 63], 3), SMALL, 1),
        (Step([300, 200, 127], [1, 2, 3]), SMALL, 2),  # its first two groups each span two requests
        (Step([300, 200], [3, 1], rows=[0, 0]), SMALL, 2),
        (Step([300, 200], 6, parents=[BRANCHES]), replace(SMALL, slot_table=True), 2),
        (Step([300, 63], 4), replace(SMALL, batch_invariant=True), 1),
    ],
    ids=["drafts", "odd-drafts", "ragged", "one-row", "broken-tree", "invariant"],
)
def test_tokens_share_a_read_of_the_keys(libraries, device, step, setup, size):
    scene = scene_of(device, setup, step)
    check_select(scene, step, scene.plan(step))
    (call,) = libraries.deep_gemm.fp8_fp4_paged_mqa_logits.call_args_list
    assert call.args[0][0].shape[1] == size


def test_the_librarys_scores_stand_where_a_slot_table_has_whole_pages(libraries, device):
    step = Step([300, 127], 2)
    scene = scene_of(device, replace(SMALL, slot_table=True), step)
    pages = scene.table[:, :320].view(2, 5, 64)
    pages.copy_(pages.sort().values)
    check_select(scene, step, scene.plan(step))
    score = libraries.deep_gemm.fp8_fp4_paged_mqa_logits
    real = score.side_effect
    score.side_effect = lambda *arguments: real(*arguments).zero_()
    inputs = scene.stored(step)
    picks = scene.attn.select(scene.plan(step), scene.cache, inputs.index_q, inputs.index_weights)
    assert picks.tolist() == [list(range(64))] * 4


@pytest.mark.parametrize(
    "setup",
    [SMALL, replace(SMALL, slot_table=True, capacity=512, workspace_bytes=400 << 10)],
    ids=["pages", "slots-in-passes"],
)
def test_a_prefill_is_scored_from_a_copy_of_the_keys(libraries, device, setup):
    scene = scene_of(device, setup, PREFILL)
    check_select(scene, PREFILL, plan := scene.plan(PREFILL))
    plan.check()
    assert (libraries.deep_gemm.fp8_fp4_mqa_logits.call_count > 1) == setup.slot_table
    assert not libraries.deep_gemm.fp8_fp4_paged_mqa_logits.called


@pytest.mark.parametrize("operation", ["select", "attend"])
def test_a_prefill_leaves_out_a_page_outside_the_cache(libraries, device, operation):
    step = Step([200, 0], [64, 64])
    scene = scene_of(device, replace(SMALL, page_gap=272), step)
    inputs, picks = scene.stored(step), scene.random_picks(step)
    scene.table[0, 1] = -1
    plan = scene.plan(step)
    if operation == "select":
        scene.check_picks(step, inputs, scene.attn.select(plan, scene.cache, inputs.index_q, inputs.index_weights))
        assert libraries.deep_gemm.fp8_fp4_mqa_logits.called
    else:
        scene.check_output(step, inputs.q, picks, scene.attn.attend(plan, scene.cache, inputs.q, picks))
        assert libraries.flash_mla.flash_mla_sparse_fwd.called and not libraries.flash_mla.flash_mla_with_kvcache.called
    with pytest.raises(nsa.CapacityError, match="outside the cache"):
        plan.check()


@pytest.mark.parametrize(("latent", "function"), [("plain", "flash_mla_sparse_fwd"), ("fp8", "flash_mla_with_kvcache")])
@pytest.mark.parametrize("has_sink", [False, True])
def test_the_librarys_own_output_is_returned_unless_the_caller_has_one(libraries, device, latent, function, has_sink):
    step, made, called = Step([100, -1, 70], 1), [], getattr(libraries.flash_mla, function)
    scene, real = scene_of(device, replace(SMALL, heads=64, latent=latent), step), called.side_effect
    called.side_effect = lambda *arguments, **options: made.append(real(*arguments, **options)) or made[-1]
    q, picks, plan = scene.stored(step).q, scene.random_picks(step), scene.plan(step)
    sink = torch.full((64,), 4.0, device=device) if has_sink else None
    for given in (None, torch.full_like(q[..., :512], torch.nan)):
        out, lse = scene.attn.attend(plan, scene.cache, q, picks, sink=sink, out=given, return_lse=True)
        scene.check_output(step, q, picks, out, lse, sink)
        assert out.data_ptr() == (made[-1][0] if given is None else given).data_ptr()
        assert out.is_contiguous()


def test_a_tokens_output_does_not_depend_on_the_queries_beside_it(libraries, device):
    step = Step([100], 3)
    scene = scene_of(device, SMALL, step)
    q, picks, plan = scene.stored(step).q, scene.random_picks(step), scene.plan(step)
    before = scene.attn.attend(plan, scene.cache, q, picks)
    q[1], q[2] = torch.nan, torch.inf
    assert torch.equal(scene.attn.attend(plan, scene.cache, q, picks)[0], before[0])


def test_the_schedule_is_made_once_a_step_and_the_table_is_read_by_each_layer(libraries, device):
    steps = Step([300, 70], 2), Step([80, 600], 2)
    scene, made = (
        scene_of(device, SMALL, *steps, Step([600, 600], 2)),
        libraries.deep_gemm.get_paged_mqa_logits_metadata,
    )
    plan = scene.plan(steps[0])
    for number, step in enumerate(steps, 1):
        plan.update(scene.batch(step))
        for _ in range(2):
            check_select(scene, step, plan)
            scene.table[:, 0] = scene.table[:, 0].flip(0)
        assert made.call_count == number


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("warmed", [False, True])
@pytest.mark.parametrize("update", ["outside", "inside", "in-an-earlier-graph"])
@pytest.mark.parametrize("new", [2, 64])
def test_a_replay_sees_each_update(libraries, device, new, update, warmed):
    steps = Step([90, 70], [new, new]), Step([700, 300], [new + 1, new - 1]), Step([-1, 500], [new, new])
    scene = scene_of(device, SMALL, *steps, Step([700, 700], [new + 1] * 2))
    prefixes, lengths = (torch.tensor(each, device=device) for each in (steps[0].prefixes, steps[0].new))
    batch = nsa.Batch.extend(scene.table, prefixes, lengths, num_tokens=2 * new)
    plan, static = scene.attn.plan(batch), scene.inputs(steps[0])
    scene.layer(scene.attn.plan(batch), static)  # compiles
    planning, layer = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    if update == "in-an-earlier-graph":
        with torch.cuda.graph(planning):
            plan.update(batch)
    if warmed:
        scene.layer(plan, static)
    with torch.cuda.graph(layer):
        if update == "inside":
            plan.update(batch)
        picks, out = scene.layer(plan, static)
    for step in steps[1:]:
        prefixes.copy_(torch.tensor(step.prefixes))
        lengths.copy_(torch.tensor(step.new))
        before = scene.pool.snapshot()
        if update != "inside":
            plan.update(batch) if update == "outside" else planning.replay()
        layer.replay()
        scene.check_layer(step, static, before, picks, out)
    plan.check()


class TestMemo:
    """On a CPU, with captures pretended."""

    @pytest.fixture(autouse=True)
    def set_up(self, monkeypatch):
        self.capturing, self.table = False, torch.tensor([[0]])
        monkeypatch.setattr(memo, "capturing", lambda device: self.capturing)
        self.plan = nsa.SparseAttention(SMALL.config, device="cpu").plan(nsa.Batch.decode(self.table, [1]))
        self.derive = mock.Mock(side_effect=lambda tokens: (tokens.positions + 100,))

    def get(self, plan=None):
        tokens = (plan or self.plan)._tokens
        return tokens.memo.get(tokens, self.derive)[0]

    def update(self, prefix):
        self.plan.update(nsa.Batch.decode(self.table, [prefix]))

    def test_what_a_graph_has_read_follows_every_update(self):
        with torch.inference_mode():
            self.get()
        self.capturing = True
        kept, self.capturing = self.get(), False
        for prefix in (2, 3, 4):
            self.update(prefix)
            assert kept.tolist() == [100 + prefix]

    def test_what_a_step_did_not_use_is_forgotten(self):
        self.get()
        for prefix in (2, 3, 4):
            self.update(prefix)
        assert self.derive.call_count == 2 and self.get().tolist() == [104]

    def test_nothing_is_kept_from_a_capture_or_after_a_captured_update(self):
        self.capturing = True
        assert self.get() is not self.get()
        self.update(2)
        self.capturing = False
        self.get()
        self.plan.positions.fill_(9)  # as a replay would
        assert self.get().tolist() == [109]

    def test_a_copy_of_the_plan_derives_its_own(self):
        self.get()
        other = copy.deepcopy(self.plan)
        self.update(2)
        assert self.get(other).tolist() == [101] and self.get().tolist() == [102]
