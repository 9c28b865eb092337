"""On a GPU where a provider has never run, it passes a self-check at set-up or steps aside.

The GPU is the CPU under another name, and its providers are the reference with faults planted.
"""

import ctypes
import sys
import types
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support.modes import MODES

import portable_nsa as nsa
from portable_nsa.devices import target
from portable_nsa.ops import OPERATIONS, Kernel, Problem, Relaunch, reads
from portable_nsa.reference import provider as reference
from portable_nsa.runtime import dispatch, providers, selfcheck

CONFIG = nsa.Config(heads=2, index_heads=4, scale=0.0625, topk=64, latent_dim=128)
RIGHT = reference.load(target.CPU)
CARD = target.Target("rocm", "gfx950", 40, 64 << 10)


def after(operation, spoil):
    def run(call):
        RIGHT[operation].run(call)
        spoil(call)

    return run


def spoilt(operation, when, **changes):
    """Right, except that a call for which `when` holds has its fields changed."""

    def run(call):
        changed = {name: change(getattr(call, name)) for name, change in changes.items() if when(call)}
        return RIGHT[operation].run(replace(call, **changed))

    return run


def reversed_heads(when):
    return spoilt("score", when, weights=lambda weights: weights.flip(1))


def doubled_scale(when):
    return spoilt("attend", when, scale=lambda scale: 2 * scale)


def shortened_rows(when):
    return spoilt("topk", when, lengths=lambda lengths: lengths // 2)


def has_raw_rows(call):
    return call.cache.layout.latent_format == "fp8_raw"


def has_trees(call):
    return call.tokens is not None and call.tokens.limits.trees


def has_slot_table(call):
    return call.tokens.limits.page_size == 1 and call.cache.page_size > 1


def does_not_compile(call):
    raise RuntimeError("no such instruction")


FAULTS = {
    "slots-off-by-one": ("plan", after("plan", lambda call: call.tokens.slots.add_(1)), "slots differ"),
    "no-index-keys": ("store", lambda call: RIGHT["store"].run(replace(call, index_k=None)), "a cache of"),
    "reversed-heads": ("score", reversed_heads(lambda call: True), "pick other positions"),
    "last-pick-lost": ("topk", after("topk", lambda call: call.out[:, -1].fill_(-1)), "out differ"),
    "two-percent": ("attend", after("attend", lambda call: call.out.mul_(1.02)), "relative error is 0.0"),
    "writes-nothing": ("attend", lambda call: None, "relative error is nan"),
    "does-not-compile": ("attend", does_not_compile, "RuntimeError: no such instruction"),
    "always-greedy": ("accept", lambda call: RIGHT["accept"].run(replace(call, uniforms=None)), "tokens differ"),
    "moves-nothing": ("commit", lambda call: None, "a cache of"),
    # Each of these stands for a kernel that is compiled apart from the others of its operation.
    "plan-of-chains": ("plan", spoilt("plan", lambda call: call.parents is None, skipped=lambda _: 1), "differ"),
    "score-of-decode": ("score", reversed_heads(lambda call: call.tokens.limits.schedule.group == 1), "pick other"),
    "score-of-pairs": ("score", reversed_heads(lambda call: call.tokens.limits.schedule.group == 2), "pick other"),
    "score-of-prefill": ("score", reversed_heads(lambda call: call.num_tokens > 16), "pick other"),
    "score-of-trees": ("score", reversed_heads(has_trees), "pick other"),
    "topk-of-many-rows": ("topk", shortened_rows(lambda call: len(call.out) > CARD.units), "out differ"),
    "topk-of-trees": ("topk", shortened_rows(has_trees), "out differ"),
    "attend-of-raw-rows": ("attend", doubled_scale(has_raw_rows), "over 'fp8_raw' rows"),
    "attend-unsplit": ("attend", doubled_scale(lambda call: call.batch_invariant), "relative error"),
    "attend-of-trees": ("attend", doubled_scale(has_trees), "relative error"),
    "attend-of-slot-tables": ("attend", doubled_scale(has_slot_table), "relative error"),
    "score-of-slot-tables": ("score", reversed_heads(has_slot_table), "pick other"),
    "attend-without-sink": ("attend", spoilt("attend", lambda call: True, sink=lambda _: None), "relative error"),
    "attend-without-lse": ("attend", spoilt("attend", lambda call: True, lse=lambda _: None), "its lse"),
    "accept-greedy": ("accept", spoilt("accept", lambda call: call.uniforms is None, logits=torch.neg), "differ"),
    "accept-as-chains": ("accept", spoilt("accept", lambda call: True, parents=lambda _: None), "differ"),
    "commit-of-raw-rows": ("commit", spoilt("commit", has_raw_rows, path=torch.zeros_like), "'fp8_raw' rows"),
}


@pytest.fixture
def tuned(forget, monkeypatch):
    """The kernels of the first of two native providers, for a test to replace."""
    kernels = dict(RIGHT)
    monkeypatch.setitem(sys.modules, "tuned_for_test", types.SimpleNamespace(load=lambda _: kernels))
    listed = [
        providers.Provider("vendor", reference.__name__, native=False, opt_in=True),
        providers.Provider("tuned", "tuned_for_test", native=True, general=True),
        providers.Provider("plain", reference.__name__, native=True, general=True),
        providers.find("reference"),
    ]
    monkeypatch.setattr(providers, "PROVIDERS", listed)
    monkeypatch.setattr(target, "CPU", target.Target("rocm", "gfx950", 2, 64 << 10))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv(dispatch.SELF_CHECK_VARIABLE, raising=False)
    return kernels


def step(attn):
    """Runs every operation, and returns what `explain` says."""
    cache, ones = nsa.Cache.allocate(CONFIG, 2), torch.ones(2, 4, 192, dtype=torch.bfloat16)
    plan = attn.plan(nsa.Batch.verify(torch.tensor([[0, 1]]), [70], 2, parents=[-1, 0]))
    attn(plan, cache, ones[:, :2], ones[:, 0], ones[..., :128], ones[:, 0, :128], ones[..., 0])
    attn.commit(plan, cache, nsa.accept([[0, 0]], torch.zeros(1, 2, 5), plan=plan))
    nsa.topk(torch.zeros(1, 5), [5], 2)
    return attn.explain(plan, cache)


@pytest.mark.filterwarnings("error")
def test_a_right_provider_is_checked_once_at_set_up_and_never_in_a_step(tuned, monkeypatch):
    checked, check, random_state = [], selfcheck.failure, torch.get_rng_state()
    monkeypatch.setattr(
        selfcheck, "failure", lambda operation, *rest: checked.append(operation) or check(operation, *rest)
    )
    attn = nsa.SparseAttention(CONFIG)
    assert checked == list(OPERATIONS) and torch.equal(torch.get_rng_state(), random_state)
    explained = step(attn) + step(nsa.SparseAttention(replace(CONFIG, scale=0.3)))
    assert checked == list(OPERATIONS)
    assert "attend: tuned" in explained and "not vendor: it serves only when named" in explained
    assert "not plain: tuned comes first" in explained


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_catches(fault):
    operation, run, symptom = FAULTS[fault]
    assert symptom in selfcheck.failure(operation, Kernel(run), CARD, CONFIG, torch.device("cpu"))


def test_a_wrong_provider_steps_aside_from_that_operation_with_a_warning(tuned):
    tuned["attend"] = Kernel(FAULTS["two-percent"][1])
    with pytest.warns(RuntimeWarning, match="tuned steps aside from 'attend' on gfx950.*relative error"):
        attn = nsa.SparseAttention(CONFIG)
    explained = step(attn)
    assert "attend: plain" in explained and "not tuned: failed its self-check" in explained
    assert "score: tuned" in explained
    with pytest.raises(nsa.UnsupportedError, match="tuned: failed its self-check"):
        step(nsa.SparseAttention(CONFIG, kernels="tuned"))


@pytest.mark.filterwarnings("error")
def test_a_narrow_provider_leaves_other_calls_to_the_general_one(tuned, monkeypatch):
    tuned["attend"] = Kernel(RIGHT["attend"].run, lambda problem: ["bf16 only"] * (problem.dtype != torch.bfloat16))
    providers.PROVIDERS[1] = providers.PROVIDERS[1]._replace(general=False)
    attn = nsa.SparseAttention(CONFIG)
    monkeypatch.setattr(selfcheck, "failure", mock.Mock(side_effect=AssertionError("checked in a step")))
    plan = attn.plan(nsa.Batch.decode(torch.tensor([[0]]), [3]))
    assert "attend: tuned" in attn.explain(plan, nsa.Cache.allocate(CONFIG, 1))
    assert "attend: plain" in attn.explain(plan, nsa.Cache.allocate(CONFIG, 1, dtype=torch.float16))


def test_set_up_does_not_build_a_top_k_that_would_never_serve(tuned):
    run = mock.Mock(side_effect=RuntimeError)
    tuned["topk"] = Kernel(run, preferred=lambda problem: False)
    assert "topk: plain" in step(nsa.SparseAttention(CONFIG)) and not run.called


def failure(operation, kernel):
    return selfcheck.failure(operation, kernel, CARD, CONFIG, torch.device("cpu"))


def test_a_check_that_compared_nothing_is_no_pass(tuned):
    tuned["attend"] = Kernel(does_not_compile, lambda problem: ["picky"] * (problem.cache.page_size != 48))
    attn = nsa.SparseAttention(CONFIG)
    plan = attn.plan(nsa.Batch.decode(torch.tensor([[0]]), [3], page_size=48))
    explained = attn.explain(plan, nsa.Cache.allocate(CONFIG, 1, page_size=48))
    assert "attend: plain" in explained and f"not tuned: {selfcheck.NOTHING_COMPARED}" in explained


def test_a_kernel_for_fp16_alone_is_checked_in_fp16():
    def only_fp16(problem):
        return ["fp16 only"] * (problem.dtype != torch.float16)

    assert failure("attend", Kernel(RIGHT["attend"].run, only_fp16)) is None
    assert "relative error" in failure("attend", Kernel(FAULTS["two-percent"][1], only_fp16))


@pytest.mark.parametrize(("option", "wrong"), [("min_p", 0.0), ("seeds", None), ("new_lens", torch.tensor([3, 4, 4]))])
def test_the_options_that_accept_says_it_reads_are_checked(option, wrong):
    run = spoilt("accept", lambda call: call.seeds is not None, **{option: lambda _: wrong})
    assert failure("accept", Kernel(run)) is None
    assert "differ" in failure("accept", Kernel(reads("min_p", "seeds", "new_lens")(run)))


@pytest.mark.parametrize("wrong_when", [True, False])
def test_a_kernel_that_may_replace_its_output_is_checked_both_ways(wrong_when):
    run = reads("may_replace_out")(doubled_scale(lambda call: call.may_replace_out == wrong_when))
    assert "relative error" in failure("attend", Kernel(run))


def test_flashmlas_widened_prefill_is_checked():
    flashmla = pytest.importorskip("portable_nsa.backends.cuda.flashmla")
    card, kernel = CARD._replace(vendor="cuda", arch="sm_100"), Kernel(doubled_scale(flashmla._worth_widening))
    assert "relative error" in selfcheck.failure("attend", kernel, card, CONFIG, torch.device("cpu"))


def test_fused_selection_is_checked():
    def select(call):
        for scores in RIGHT["score"].run(call):
            RIGHT["topk"].run(scores)

    assert failure("score", Kernel(RIGHT["score"].run, select=select)) is None
    assert "no such instruction" in failure("score", Kernel(RIGHT["score"].run, select=does_not_compile))
    assert "pick other" in failure("score", Kernel(RIGHT["score"].run, select=lambda call: None))


@pytest.mark.parametrize("stale", [False, True])
def test_relaunches_are_checked(stale):
    def at(address, like):
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        memory = (ctypes.c_char * (span * like.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())

    def store(call):
        def launch(tokens, cache, nope, rope, keys):
            rows = {"nope": at(nope, call.nope), "rope": call.rope if stale else at(rope, call.rope)}
            RIGHT["store"].run(replace(call, tokens=tokens, cache=cache, index_k=at(keys, call.index_k), **rows))

        RIGHT["store"].run(call)
        return Relaunch(launch)

    found = failure("store", Kernel(store))
    assert "a cache of" in found if stale else found is None


def test_a_call_without_set_up_is_checked_too(tuned):
    tuned["topk"] = Kernel(FAULTS["last-pick-lost"][1])
    with pytest.warns(RuntimeWarning, match="steps aside from 'topk'"):
        assert nsa.topk(torch.arange(5.0)[None], [5], 2).tolist() == [[3, 4]]


def test_a_first_call_under_graph_capture_is_refused_unless_it_was_set_up(tuned, monkeypatch):
    def choose(operation):
        with monkeypatch.context() as patch:
            patch.setattr(dispatch.arguments, "resolve_device", lambda _: torch.device("cuda"))
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            return dispatch.choose(operation, dispatch.normalise("auto"), Problem(target.CPU))[0]

    with pytest.raises(nsa.UnsupportedError, match=r"self-check of 'accept'.*before the capture"):
        choose("accept")
    nsa.SparseAttention(CONFIG)
    assert choose("accept") == choose("topk") == "tuned"


@pytest.mark.filterwarnings("error")
def test_a_full_card_is_not_held_against_a_provider(tuned):
    tuned["attend"] = Kernel(mock.Mock(spec=[], side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        nsa.SparseAttention(CONFIG)
    tuned["attend"] = RIGHT["attend"]
    assert "attend: tuned" in step(nsa.SparseAttention(CONFIG))


@pytest.mark.parametrize("mode", MODES)
def test_an_engines_settings_of_torch_fail_no_check(mode):
    device = torch.device("cpu")
    with MODES[mode](device):
        failures = {name: selfcheck.failure(name, RIGHT[name], target.CPU, CONFIG, device) for name in OPERATIONS}
    assert failures == dict.fromkeys(OPERATIONS)


def test_the_variable_turns_it_off(tuned, monkeypatch):
    tuned["topk"] = Kernel(FAULTS["last-pick-lost"][1])
    monkeypatch.setenv(dispatch.SELF_CHECK_VARIABLE, "0")
    assert nsa.topk(torch.arange(5.0)[None], [5], 2).tolist() == [[3, -1]]


@pytest.mark.parametrize("sizes", [{"latent_dim": 48, "rope_dim": 0, "index_dim": 6}, {"topk": 1}, {"topk": 100_000}])
def test_unusual_models_can_be_checked(sizes):
    config = selfcheck.model("attend", replace(CONFIG, **sizes))
    for operation in selfcheck.BY_MODEL:
        assert selfcheck.failure(operation, RIGHT[operation], target.CPU, config, torch.device("cpu")) is None
        assert selfcheck.failure(operation, Kernel(does_not_compile), target.CPU, config, torch.device("cpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_triton_kernels_pass_on_this_gpu(operation, device):
    card = target.of(device)
    kernel = providers.load(providers.find(card.vendor), card)[operation]
    assert selfcheck.failure(operation, kernel, card, nsa.Config.preset("glm-5", tp=8), device) is None
