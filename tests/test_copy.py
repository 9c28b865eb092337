"""`copy_from`, against the suite's own reading of the documented bytes."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from support.stepping import CONFIG, ON_GPU, history, layer_inputs, no_waiting, same_bytes

import portable_nsa as nsa
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.pool import Pool
from portable_nsa.conformance.spec import Setup
from portable_nsa.devices import target
from portable_nsa.runtime import copies, providers

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SETUPS = [
    Setup(fp8=FN),
    Setup(fp8=FN, hadamard=False, page_size=1),
    Setup(fp8=FNUZ, index="fp8_preshuffled", page_size=16, page_gap=4),
    Setup(fp8=FNUZ, latent="fp8_raw", hadamard=False),
    Setup(fp8=FN, latent="fp8_raw", index="plain", page_size=7),
    Setup(latent="plain", index="plain"),
    Setup(latent="plain", index="plain", dtype=torch.float16),
]
SLOTS = torch.arange(1, 21)


def filled(setup, device):
    """A pool, and the rows and keys that it was given."""
    pool, generator = Pool(setup, 32, device), torch.Generator().manual_seed(0)
    rows, keys = (torch.randn(len(SLOTS), width, generator=generator).to(device, setup.dtype) for width in (576, 128))
    pool.put_latent_bytes(SLOTS.to(device), pool.encode_latent(rows, setup.free_scales))
    pool.put_index_bytes(SLOTS.to(device), pool.encode_index(keys, setup.free_scales))
    return pool, rows, keys


def values(pool, slots):
    slots = slots.to(pool.cache.device)
    return pool.decode_latent(pool.latent_bytes(slots)), pool.decode_index(pool.index_bytes(slots))


def test_every_layout_converts_to_every_other(device):
    for (old, new), place in itertools.product(itertools.product(SETUPS, SETUPS), {device, torch.device("cpu")}):
        source, (direct, _, _) = filled(old, place)[0], filled(new, device)
        pool = Pool(new, 32, device)
        pool.cache.copy_from(source.cache, SLOTS, SLOTS + 5)
        for got, expected in zip(values(pool, SLOTS + 5), values(direct, SLOTS), strict=True):
            # Three roundings to fp8, of 2.7% each: the source's, the copy's and the expected values' own.
            assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.07, (old, new)


@pytest.mark.parametrize("free_scales", [False, True])
def test_a_change_of_flavour_rounds_nothing_and_comes_back(device, free_scales):
    old, new = (replace(SETUPS[at], free_scales=free_scales) for at in (0, 2))
    source, there, back = filled(old, device)[0], Pool(new, 2, device), Pool(old, 1, device)
    there.cache.copy_from(source.cache, SLOTS, SLOTS)
    back.cache.copy_from(there.cache, SLOTS, SLOTS)
    for pool in (there, back):
        assert all(map(torch.equal, values(pool, SLOTS), values(source, SLOTS)))


@pytest.mark.parametrize("new", [SETUPS[0], SETUPS[2]], ids=["same flavour", "other flavour"])
def test_free_scales_do_not_break_a_promise_of_powers_of_two(device, new):
    source, pool, slots = (
        filled(replace(SETUPS[0], free_scales=True), device)[0],
        Pool(new, 2, device),
        SLOTS.to(device),
    )
    source.put_latent_bytes(slots[:5], filled(SETUPS[0], device)[0].latent_bytes(slots[:5]))
    assert pool.cache.power_of_two_scales and not source.cache.power_of_two_scales
    pool.cache.copy_from(source.cache, slots, slots)
    assert (pool.latent_bytes(slots)[:, 512:528].view(torch.float32).frexp().mantissa == 0.5).all()
    (rows, keys), (old_rows, old_keys) = values(pool, SLOTS), values(source, SLOTS)
    assert torch.equal(rows[:5], old_rows[:5]) and torch.equal(keys, old_keys)
    assert ((rows - old_rows).norm(dim=1) / old_rows.norm(dim=1)).max() < 0.04  # one rounding to fp8


def test_a_request_decodes_as_before_on_another_page_size_layout_and_flavour(device):
    length = CONFIG.topk + 100
    table, cache = history(1, length + 28, device, fp8=FN)
    attn = nsa.SparseAttention(CONFIG, device=device, kernels="reference")
    layout = {"page_size": 16, "index_format": "fp8_preshuffled", "fp8": FNUZ}
    other = nsa.Cache.allocate(CONFIG, length // 16 + 1, device=device, **layout)
    other_table = torch.randperm(length // 16 + 1, device=device)[None]
    slots = [
        attn.plan(nsa.Batch.extend(pages, [0], [length], page_size=size)).slots
        for pages, size in ((table, 64), (other_table, 16))
    ]
    other.copy_from(cache, *slots)
    q, latent, index_q, index_k, weights = layer_inputs(1, device, seed=1)
    results = []
    for pages, each in ((table, cache), (other_table, other)):
        plan = attn.plan(nsa.Batch.decode(pages, [length], page_size=each.page_size))
        attn.store(plan, each, latent, index_k)
        picks = attn.select(plan, each, index_q, weights)
        results.append((picks, attn.attend(plan, each, q, picks)))
    assert all(map(torch.equal, *results))


def test_values_saturate_in_a_narrower_dtype():
    wide, narrow = (
        nsa.Cache.allocate(CONFIG, 1, latent_format="plain", index_format="plain", dtype=dtype, device="cpu")
        for dtype in (torch.bfloat16, torch.float16)
    )
    wide.latent[0, 0, :2] = wide.index[0, 0, :2] = torch.tensor([1e6, -1e6])
    narrow.copy_from(wide, [0], [3])
    assert narrow.latent[0, 3, :2].tolist() == narrow.index[0, 3, :2].tolist() == [65504, -65504]


def test_caches_that_share_memory_read_before_they_write(device):
    _, cache = history(1, 128, device)
    expected = copy.deepcopy(cache)
    expected.move(range(100), range(1, 101))
    cache.copy_from(copy.copy(cache), range(100), range(1, 101))
    assert same_bytes(cache, expected)


@pytest.mark.parametrize("case", ["copy", "copy-plain-to-other-pages", "copy-to-preshuffled", "copy-latent-only"])
def test_the_kernel_copies_the_same_bytes(device, monkeypatch, case):
    assert not isinstance(providers.load(providers.find("portable"), target.of(device)), str)
    launches = []
    monkeypatch.setattr(copies, "_is_one_launch", lambda *caches: not launches.append(caches))
    execute(CASES[f"store/{case}"], str(device), "reference")
    assert launches


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_equal_layouts_on_one_gpu_take_one_launch_and_no_wait(device):
    (_, source), (_, cache) = history(1, 128, device), history(1, 128, device, seed=1)
    slots = torch.arange(source.num_slots, device=device)
    cache.copy_from(source, slots[:1], slots[:1])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with no_waiting():
            cache.copy_from(source, slots, slots)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["_copy"]
    assert same_bytes(cache, source)


def other(**options):
    config = nsa.Config(2, 4, 1.0, **{name: options.pop(name) for name in list(options) if name.endswith("_dim")})
    return nsa.Cache.allocate(config, 1, device="cpu", **options)


@pytest.mark.parametrize(
    "source, src, dst, error, message",
    [
        (torch.zeros(3), [0], [0], nsa.InputError, "source: expected a Cache"),
        (other(index_format=None), [0], [0], nsa.InputError, "source: expected a cache that has the index"),
        (other(rope_dim=32), [0], [0], nsa.InputError, "source: expected this cache's rope_dim of 64, got 32"),
        (other(index_dim=64), [0], [0], nsa.InputError, "source: expected this cache's index_dim"),
        (other(), [0, 1], [0], nsa.InputError, "dst_slots: expected 2 values"),
        (other(), [0.5], [0], nsa.InputError, "src_slots: expected"),
        (other(), [0, 1, 2], [7, 3, 7], nsa.InputError, "dst_slots: expected each slot once, got 7 again"),
        (other(), [0, 64], [0, 1], nsa.CapacityError, "src_slots: slot 64 needs a cache of 65 slots"),
        (other(), [0, 1], [0, 1000], nsa.CapacityError, "dst_slots: slot 1000"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(device, source, src, dst, error, message):
    _, cache = history(1, 64, device)
    before = copy.deepcopy(cache)
    with pytest.raises(error, match=message):
        cache.copy_from(source, src, dst)
    assert same_bytes(cache, before)
