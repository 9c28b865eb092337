"""Dispatch: the order of providers, exact architectures, objections, and what `explain` says."""

import sys
from types import SimpleNamespace

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.devices import target
from portable_nsa.devices.target import Target
from portable_nsa.ops import Kernel, Problem
from portable_nsa.runtime import dispatch, providers, selfcheck
from portable_nsa.runtime.providers import Provider

CONFIG = nsa.Config.preset("glm-5", tp=8)
STAGES = ("score", "topk", "attend")


def card(arch):
    return Target("rocm" if arch.startswith("gfx") else "cuda", arch, 100, 99 << 10)


def layer():
    attn = nsa.SparseAttention(CONFIG, device="cpu")
    batch = nsa.Batch.verify(torch.zeros(2, 64, dtype=torch.int32), [5, 9], 3, parents=[-1, 0, 0])
    return attn, attn.plan(batch), nsa.Cache.allocate(CONFIG, 1, device="cpu")


def unloadable(_):
    raise OSError("libvendor.so: not found")


@pytest.fixture
def choose(forget, monkeypatch):
    """Chooses a top-k kernel among made-up providers."""

    def serving(**options):
        return lambda _: {"topk": Kernel(print, **options)}

    made_up = {
        "missing": (unloadable, False, ()),
        "malformed": (lambda _: {"top_k": print}, False, ()),
        "vendor": (serving(objections=lambda problem: ["needs k 2048"] * (problem.width != 2048)), False, ("sm_100",)),
        "wide": (serving(preferred=lambda problem: problem.width > 100), True, ("cuda",)),
        "general": (serving(objections=lambda problem: ["needs k above 1"] * (problem.width == 1)), True, ()),
        "reference": (serving(), False, ()),
    }
    for name, (load, _, _) in made_up.items():
        monkeypatch.setitem(sys.modules, f"made_up_{name}", SimpleNamespace(load=load))
    ran_on = "sm_100", "sm_120", "gfx950"  # so that none is self-checked
    listed = [Provider(name, f"made_up_{name}", *traits, ran_on) for name, (_, *traits) in made_up.items()]
    monkeypatch.setattr(providers, "PROVIDERS", listed)

    def choose(arch, kernels, k):
        problem = Problem(target.CPU if arch == "cpu" else card(arch), width=k)
        return dispatch.choose("topk", dispatch.normalise(kernels), problem)[0]

    return choose


@pytest.mark.parametrize(
    ("arch", "kernels", "k", "chosen"),
    [
        ("sm_100", "auto", 2048, "vendor"),
        ("sm_120", "auto", 2048, "wide"),
        ("gfx950", "auto", 2048, "general"),
        ("sm_100", "auto", 512, "wide"),
        ("sm_100", "auto", 64, "general"),
        ("sm_100", "wide", 1, "wide"),
        ("sm_100", "native", 2048, "wide"),
        ("sm_100", "reference", 2048, "reference"),
        ("sm_100", {"topk": "general"}, 2048, "general"),
        ("sm_100", {"attend": "general"}, 2048, "vendor"),
        ("cpu", "auto", 2048, "reference"),
    ],
)
def test_the_first_allowed_provider_without_an_objection_serves(choose, arch, kernels, k, chosen):
    assert choose(arch, kernels, k) == chosen


def test_a_gpu_never_drops_to_the_reference_and_hears_every_reason(choose):
    with pytest.raises(nsa.UnsupportedError) as refusal:
        choose("gfx950", "auto", 1)
    heading, missing, malformed, *others = str(refusal.value).splitlines()
    assert heading == "no kernel serves 'topk' on gfx950 with kernels='auto':"
    assert missing == "  missing: OSError: libvendor.so: not found"
    assert malformed.startswith("  malformed: load must return a dict of Kernel by operation")
    assert others == [
        "  vendor: serves sm_100, not gfx950",
        "  wide: serves cuda, not gfx950",
        "  general: needs k above 1",
        "  reference: a GPU uses it only when asked",
    ]


def test_a_forced_choice_never_falls_back(choose):
    with pytest.raises(nsa.UnsupportedError, match="vendor: needs k 2048"):
        choose("sm_100", "vendor", 512)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_130", "gfx90a"])
def test_a_gpu_without_kernels_of_its_own_gets_the_shared_ones(arch, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv(dispatch.SELF_CHECK_VARIABLE, "0")  # the card is not here
    attn, plan, cache = layer()
    for operation, problem in attn._problems(plan, cache).items():
        chosen = dispatch.choose(operation, dispatch.normalise("native"), problem._replace(target=card(arch)))[0]
        assert chosen in ("portable", card(arch).vendor), operation


@pytest.fixture
def stages(forget, monkeypatch):
    """Who serves score, top-k and attend, among the real list of providers with every library installed."""
    offered = {"hopper": STAGES, "blackwell": STAGES[1:], "deepgemm": ("score",), "flashinfer": ("topk",)}
    offered |= dict.fromkeys(("flashmla", "trtllm", "trtllm-fp8"), ("attend",))
    traits, checked = {"trtllm": {"latent_formats": ("plain",)}, "trtllm-fp8": {"rounds_queries": True}}, []

    traits["flashinfer"] = {"preferred": lambda problem: False}

    def load(provider, *_):
        return dict.fromkeys(offered.get(provider.name, STAGES), Kernel(provider.name, **traits.get(provider.name, {})))

    def check(operation, kernel, *_):
        checked.append(kernel.run)
        return "wrong" if kernel.run in stages.failing else None

    def stages(target, kernels="auto"):
        attn, plan, cache = layer()
        problems = attn._problems(plan, cache)
        with monkeypatch.context() as patch:
            patch.setattr(providers, "_load", load)
            patch.setattr(selfcheck, "failure", check)
            given = dispatch.normalise(kernels)
            return " ".join(dispatch.choose(name, given, problems[name]._replace(target=target))[0] for name in STAGES)

    stages.traits, stages.checked, stages.failing = traits, checked, ()
    monkeypatch.delenv(dispatch.SELF_CHECK_VARIABLE, raising=False)
    return stages


@pytest.mark.parametrize(
    ("target", "auto", "native"),
    [
        (card("sm_90"), "hopper hopper hopper", "hopper hopper hopper"),
        (card("sm_90")._replace(rehearses=True), "deepgemm blackwell flashmla", "cuda blackwell blackwell"),
        (card("sm_100"), "deepgemm blackwell flashmla", "cuda blackwell blackwell"),
        (card("sm_103"), "deepgemm blackwell flashmla", "cuda blackwell blackwell"),
        (card("sm_120"), "cuda blackwell blackwell", "cuda blackwell blackwell"),
        (card("sm_80"), "cuda cuda cuda", "cuda cuda cuda"),
        (card("gfx950"), "aiter aiter aiter", "rocm rocm rocm"),
    ],
)
def test_a_library_serves_after_its_self_check_wherever_ours_are_not_known_to_win(stages, target, auto, native):
    assert (stages(target), stages(target, "native")) == (auto, native)
    assert set(stages.checked) == (set() if target.kind == "sm_90" else {*auto.split(), *native.split()})


@pytest.mark.parametrize("trait", [{"rounds_queries": True}, {"preferred": lambda problem: False}])
def test_auto_leaves_out_a_library_that_may_miss_the_bound(stages, trait):
    stages.traits["flashmla"] = trait
    assert stages(card("sm_100")) == "deepgemm blackwell blackwell"
    assert stages(card("sm_100"), {"attend": "flashmla"}).endswith("flashmla")


def test_a_library_that_fails_its_self_check_steps_aside(stages):
    stages.failing = ("deepgemm",)
    with pytest.warns(RuntimeWarning, match="deepgemm steps aside from 'score'"):
        assert stages(card("sm_100")) == "cuda blackwell flashmla"


@pytest.mark.parametrize(("major", "kind"), [(9, "rehearsal"), (10, "sm_100")])
def test_only_hopper_can_stand_in_for_an_unmeasured_card(forget, monkeypatch, major, kind):
    found = SimpleNamespace(multi_processor_count=100, shared_memory_per_block=1 << 16, major=major, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setenv(target.REHEARSAL_VARIABLE, "1")
    device = target.of(torch.device("cuda", 0))
    assert (device.arch, device.kind) == (f"sm_{major}0", kind)


@pytest.mark.parametrize(
    ("hip", "properties", "arch", "fp8"),
    [
        (None, {"major": 12, "minor": 0}, "sm_120", torch.float8_e4m3fn),
        (None, {"major": 10, "minor": 0}, "sm_100", torch.float8_e4m3fn),
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-"}, "gfx942", torch.float8_e4m3fnuz),
        ("7.0", {"gcnArchName": "gfx950:sramecc+:xnack-"}, "gfx950", torch.float8_e4m3fn),
    ],
)
def test_the_architecture_is_exact_and_decides_the_fp8_flavour(forget, monkeypatch, hip, properties, arch, fp8):
    found = SimpleNamespace(multi_processor_count=100, shared_memory_per_block=1 << 16, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(torch.version, "hip", hip)
    device = target.of(torch.device("cuda", 0))
    assert (device.arch, device.fp8) == (arch, fp8)


def test_explain_gives_each_operations_provider_and_a_reason_for_every_other():
    attn, plan, cache = layer()
    lines = attn.explain(plan, cache).splitlines()
    operations = ["plan", "store", "score", "topk", "attend", "commit"]
    assert [line for line in lines if not line.startswith("  not ")] == [f"{name}: reference" for name in operations]
    assert len(lines) == len(operations) * len(providers.PROVIDERS)
    assert "  not portable: a CPU uses the reference unless asked otherwise" in lines
