"""The cache formats, on seeded random layouts, against the suite's own reading of the documented bytes."""

import copy
import pickle

import pytest
import torch
from hypothesis import strategies as st
from support.properties import for_all

import portable_nsa as nsa
from portable_nsa.conformance.cases.store import stores
from portable_nsa.conformance.scene import Scene
from portable_nsa.conformance.spec import Setup, Step
from portable_nsa.contract.formats import FP8_FLAVOURS, INDEX_FORMATS, LATENT_FORMATS

CONFIG = Setup().config
FP8 = {"page_size": 64, "latent_format": "fp8", "index_format": "fp8", "hadamard": True}


def draw_setup(draw, **fixed):
    index = draw(st.sampled_from(list(INDEX_FORMATS)))
    drawn = {
        "latent": draw(st.sampled_from(list(LATENT_FORMATS))),
        "index": index,
        "page_size": 16 * draw(st.integers(1, 16)) if index == "fp8_preshuffled" else draw(st.integers(1, 256)),
        "page_gap": draw(st.sampled_from([0, 4, 272])),
        "latent_dim": draw(st.sampled_from([512, 128, 384])),
        "rope_dim": draw(st.sampled_from([64, 0, 16])),
        "index_dim": draw(st.sampled_from([128, 32])),
        "dtype": draw(st.sampled_from([torch.bfloat16, torch.float16])),
        "fp8": draw(st.sampled_from(FP8_FLAVOURS)),
        "hadamard": draw(st.booleans()),
        "slot_table": draw(st.booleans()),
        "values": draw(st.sampled_from(["normal", "wide", "tiny"])),
    }
    return Setup(heads=1, index_heads=1, **drawn | fixed)


def test_any_layout_gets_the_documented_bytes_and_no_others(device, kernels):
    def check(draw, subject):
        requests = draw(st.lists(st.tuples(st.integers(-1, 270), st.integers(0, 20)), min_size=1, max_size=3))
        stores(subject, draw_setup(draw), Step(*zip(*requests, strict=True)))

    for_all(check, device, kernels, examples=120, slow_examples=20)


def test_scaled_rows_read_back_within_half_a_step(device, kernels):
    def check(draw, subject):
        step = Step([0], 8)
        scene = Scene(subject, draw_setup(draw, latent="fp8", index=None, dtype=torch.bfloat16), step)
        dim, limit = scene.setup.latent_dim, torch.finfo(scene.setup.fp8).max
        latent = scene.inputs(step).latent * 2.0 ** draw(st.integers(-40, 100))
        scene.attn.store(scene.plan(step), scene.cache, latent, None)
        rows = scene.pool.latent_bytes(scene.facts(step).slots)
        back, scales = scene.pool.decode_latent(rows), rows[:, dim : dim + dim // 32].clone().view(torch.float32)
        given, error = latent[:, :dim].float(), (back - latent)[:, :dim].abs()
        assert (error <= torch.maximum(given.abs() / 16, scales.repeat_interleave(128, 1) / 1024)).all()
        assert torch.equal(back[:, dim:], latent[:, dim:].float())
        amax = given.abs().unflatten(1, (-1, 128)).amax(2).clamp(min=1e-4)
        assert ((scales.frexp().mantissa == 0.5) & (amax <= scales * limit) & (amax > scales * limit / 2)).all()

    for_all(check, device, kernels, examples=60, slow_examples=6)


def test_move_reads_all_before_it_writes(device):
    def check(draw, subject):
        scene = Scene(subject, draw_setup(draw), Step([300], 1))
        pool, expected = scene.pool, scene.pool.snapshot()
        used = scene.facts(Step([0], 300)).slots.tolist()
        slots = st.sampled_from([*draw(st.lists(st.sampled_from(used), min_size=2, max_size=6)), -1, -7])
        pairs = draw(st.lists(st.tuples(slots, slots), max_size=8))
        for source, destination in (subject.tensor(pair)[:, None] for pair in pairs if min(pair) >= 0):
            expected.put_latent_bytes(destination, pool.latent_bytes(source))
            expected.put_index_bytes(destination, pool.index_bytes(source))
        convert = draw(st.sampled_from([list, subject.tensor]))
        scene.cache.move(convert([source for source, _ in pairs]), convert([destination for _, destination in pairs]))
        pool.expect(expected)

    for_all(check, device, "reference", examples=100, slow_examples=30)


@pytest.mark.parametrize(
    ("latent_format", "index_format", "latent", "index"),
    [
        ("plain", "plain", (torch.float16, (3, 16, 576)), (torch.float16, (3, 16, 128))),
        ("fp8", "fp8", (torch.uint8, (3, 16, 656)), (torch.uint8, (3, 16 * 132))),
        ("fp8_raw", "fp8_preshuffled", (torch.float8_e4m3fn, (3, 16, 576)), (torch.uint8, (3, 16 * 132))),
    ],
)
def test_allocate_gives_the_documented_tensors_zeroed(latent_format, index_format, latent, index):
    formats = {"latent_format": latent_format, "index_format": index_format}
    cache = nsa.Cache.allocate(CONFIG, 3, page_size=16, dtype=torch.float16, device="cpu", **formats)
    assert [(tensor.dtype, tensor.shape) for tensor in (cache.latent, cache.index)] == [latent, index]
    assert not cache.latent.view(torch.uint8).any() and not cache.index.view(torch.uint8).any()


@pytest.mark.parametrize("dtype", [torch.uint8, *FP8_FLAVOURS])
@pytest.mark.parametrize(
    ("latent_shape", "index_shape"),
    [((128, 1, 656), (2, 64, 1, 132)), ((128, 656), (2, 64, 132)), ((2, 64, 1, 656), (2, 64 * 132))],
)
def test_wrap_writes_into_an_engines_own_tensors_in_their_flavour(latent_shape, index_shape, dtype):
    own = nsa.Cache.allocate(CONFIG, 2, fp8=None if dtype == torch.uint8 else dtype, device="cpu")
    latent, index = (torch.zeros(shape, dtype=torch.uint8) for shape in (latent_shape, index_shape))
    attn = nsa.SparseAttention(CONFIG, device="cpu")
    plan = attn.plan(nsa.Batch.verify(torch.tensor([[1, 0]]), [62], 4))
    rows = torch.randn(4, 704, generator=torch.Generator().manual_seed(0)).bfloat16()
    for cache in (own, nsa.Cache.wrap(CONFIG, latent.view(dtype), index.view(dtype), **FP8)):
        attn.store(plan, cache, rows[:, :576], rows[:, 576:])
    assert latent.any() and torch.equal(latent.flatten(), own.latent.flatten())
    assert index.any() and torch.equal(index.flatten(), own.index.flatten())


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"latent": None, "index": None}, "at least one tensor"),
        ({"latent": zeros(2, 64, 576)}, r"latent: expected \[pages, 64, 656\]"),
        ({"latent": zeros(4, 32, 656)}, r"latent: expected \[pages, 64, 656\]"),
        ({"latent": zeros(100, 656)}, r"\[pages \* 64, 656\]"),
        ({"latent": zeros(2, 656, 64).mT}, "contiguous rows"),
        ({"latent": zeros(2, 64, 658)[..., 2:]}, "divisible by 4"),
        ({"latent": zeros(1, 64, 656).expand(2, 64, 656)}, "latent: expected slots that do not overlap"),
        ({"index": zeros(8452).unfold(0, 8448, 4)}, "index: expected slots that do not overlap"),
        ({"latent": zeros(0, 64, 656)}, "slots, got 0"),
        ({"latent": zeros(2, 64, 656, dtype=torch.bfloat16)}, "latent: expected torch.uint8.*for format 'fp8'"),
        ({"latent_format": "plain"}, "latent: expected torch.bfloat16"),
        ({"index": zeros(2, 64, 128)}, r"index: expected \[pages, 8448\]"),
        ({"index": zeros(2, 64, 136)[..., :132]}, "contiguous pages"),
        ({"index": zeros(2, 8448).to("meta")}, "index: expected a tensor on cpu"),
        ({"index": zeros(2, 8448, dtype=FP8_FLAVOURS[1]), "fp8": FP8_FLAVOURS[0]}, "index: .* flavour"),
        ({"fp8": torch.float8_e5m2}, "fp8: expected one of"),
        ({"hadamard": None}, "hadamard: expected one of"),
        ({"page_size": 257}, "page_size: expected an integer from 1 to 256"),
        ({"page_size": 8, "index_format": "fp8_preshuffled"}, "divisible by 16"),
        ({"config": Setup(index_dim=96).config}, "hadamard: needs an index_dim that is a power of two"),
        ({"config": Setup(latent_dim=48).config}, "latent_format: 'fp8' needs a latent_dim divisible by 128"),
    ],
)
def test_wrap_refuses_what_it_would_misread(changes, message):
    with pytest.raises(nsa.InputError, match=message):
        nsa.Cache.wrap(**{"config": CONFIG, "latent": zeros(2, 64, 656), "index": zeros(2, 8448), **FP8} | changes)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_writes_into_its_own_tensors(duplicate):
    options = {"index_format": "fp8_preshuffled", "dtype": torch.float16, "hadamard": False, "fp8": FP8_FLAVOURS[1]}
    cache = nsa.Cache.allocate(CONFIG, 1, device="cpu", **options)
    cache.latent[0, 0], cache.index[0, 0] = 7, 7
    twin = duplicate(cache)
    twin.move([0], [1])
    assert twin.layout == cache.layout
    assert twin.latent[0, 1, 0] == twin.index[0, 16] == 7 and cache.latent[0, 1, 0] == cache.index[0, 16] == 0


@pytest.mark.parametrize("name", ["latent", "index"])
def test_a_tensor_cannot_be_swapped_behind_the_kernels(name):
    cache = nsa.Cache.allocate(CONFIG, 1, device="cpu")
    with pytest.raises(AttributeError, match=f"^{name}: it is fixed"):
        setattr(cache, name, getattr(cache, name).clone())
    cache.latent += 1  # assigns the same tensor
    assert cache.latent.all()


def test_a_refused_move_moves_nothing():
    cache = nsa.Cache.allocate(CONFIG, 1, device="cpu")
    cache.latent[0, 0] = 7
    with pytest.raises(nsa.CapacityError, match="dst_slots: slot 64 needs a cache of 65 slots"):
        cache.move([0, 0], [1, 64])
    assert not cache.latent[0, 1:].any()


def test_the_layout_is_read_only_and_can_be_pickled():
    cache = nsa.Cache.allocate(nsa.Config.preset("glm-5"), 1, page_size=16, latent_format="plain", device="cpu")
    expected = {"page_size": 16, "latent_format": "plain", "index_format": "fp8", "dtype": torch.bfloat16}
    assert pickle.loads(pickle.dumps(cache.layout))._asdict() == expected | {
        "fp8": torch.float8_e4m3fn,
        "hadamard": True,
    }
    with pytest.raises(AttributeError, match="it is fixed"):
        cache.layout = cache.layout._replace(page_size=64)


def test_the_promise_of_power_of_two_scales_reaches_kernels_and_survives_pickling():
    config = nsa.Config.preset("glm-5")
    attn, own = nsa.SparseAttention(config, device="cpu"), nsa.Cache.allocate(config, 1, device="cpu")
    stored = {"page_size": 64, "latent_format": "fp8", "index_format": "fp8", "hadamard": True}
    plan = attn.plan(nsa.Batch.decode(torch.tensor([[0]]), [0]))
    for cache, promised in ((own, True), (nsa.Cache.wrap(config, own.latent, own.index, **stored), False)):
        assert attn._problems(plan, pickle.loads(pickle.dumps(cache)))["attend"].power_of_two_scales is promised


@pytest.mark.parametrize("index_format", [*INDEX_FORMATS, None])
@pytest.mark.parametrize("latent_format", LATENT_FORMATS)
def test_a_page_takes_the_documented_bytes(latent_format, index_format):
    row = {"plain": 1152, "fp8": 656, "fp8_raw": 576}[latent_format]
    key = {"plain": 256, None: 0}.get(index_format, 132)
    layout = {"page_size": 32, "latent_format": latent_format, "index_format": index_format}
    assert nsa.Cache.page_bytes(CONFIG, **layout) == 32 * (row + key)


def test_a_cache_without_an_index_stores_and_attends_but_does_not_select(device):
    attn = nsa.SparseAttention(CONFIG, device=device)
    cache = pickle.loads(pickle.dumps(nsa.Cache.allocate(CONFIG, 1, index_format=None, device=device)))
    assert (cache.index, cache.layout.index_format, cache.layout.hadamard) == (None, None, False)
    plan = attn.plan(nsa.Batch.decode(torch.zeros(1, 1, dtype=torch.int32, device=device), [0]))
    ones = torch.ones(1, 32, 576, dtype=torch.bfloat16, device=device)
    attn.store(plan, cache, ones[:, 0], None)
    assert (attn.attend(plan, cache, ones[:, :8], plan.positions[:, None]) == 1).all()
    with pytest.raises(nsa.InputError, match="index"):
        attn.select(plan, cache, ones[..., :128], ones[..., 0])
