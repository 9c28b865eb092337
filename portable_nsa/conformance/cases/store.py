"""`store` and `copy_from` write exactly the documented bytes, and no others."""

from dataclasses import replace

import torch

from ...errors import CapacityError
from ...plan import Plan
from .. import checks
from ..case import Group, Size
from ..pool import Pool
from ..scene import Inputs, Scene
from ..spec import FNUZ, LAYOUTS, STEPS, Setup, Step
from ..subject import Subject

GROUP = Group("store", ("store",))
_STEP = STEPS["mixed"]


def _check_store(scene: Scene, step: Step, inputs: Inputs) -> Plan:
    setup, plan, expected = scene.setup, scene.plan(step), scene.pool.snapshot()
    scene.write(step, inputs, expected)
    latent, index_k = inputs.latent if setup.latent else None, inputs.index_k if setup.index else None
    scene.attn.store(plan, scene.cache, latent, index_k)
    scene.pool.expect(expected)
    return plan


def stores(subject: Subject, setup: Setup, step: Step = _STEP) -> None:
    scene = Scene(subject, setup, step)
    _check_store(scene, step, scene.inputs(step, step.num_tokens + 1)).check()


for _name, _setup in {
    "fp8": Setup(),
    "plain": Setup(latent="plain", index="plain"),
    "raw-and-preshuffled": Setup(latent="fp8_raw", index="fp8_preshuffled"),
    **LAYOUTS,
    "fnuz-raw-and-preshuffled": Setup(fp8=FNUZ, latent="fp8_raw", index="fp8_preshuffled"),
    "no-hadamard": Setup(hadamard=False),
    "latent-only": Setup(index=None),
    "index-only": Setup(latent=None),
    "wide-values": Setup(values="wide"),
    "huge-values": Setup(values="huge"),
    "tiny-values": Setup(values="tiny"),
    "raw-saturates": Setup(latent="fp8_raw", index="fp8_preshuffled", values="huge"),
    "page-size-1": Setup(page_size=1),
    "page-size-48-preshuffled": Setup(page_size=48, latent="fp8_raw", index="fp8_preshuffled"),
    "no-rope": Setup(rope_dim=0),
    "small-geometry": Setup(latent="plain", latent_dim=48, rope_dim=8, index_dim=32),
}.items():
    GROUP.add(_name, stores, _setup)
GROUP.add("tree", stores, Setup(), STEPS["tree"])
GROUP.add("long-prefill", stores, Setup(), Step([100, 0], [70000, 999]), size=Size.LARGE)


def _rounds(subject: Subject, setup: Setup) -> None:
    """Every fp8 value, every midpoint between two, and their neighbours; then amax on and around a power of two."""
    step = Step([3], [8])
    scene = Scene(subject, setup, step)
    inputs, limit = scene.inputs(step), torch.finfo(scene.pool.fp8).max
    values = torch.arange(127, dtype=torch.uint8).view(scene.pool.fp8).float()
    middles = (values[:-1] + values[1:]) / 2
    probes = torch.cat([values, middles, middles * (1 + 2**-7), middles * (1 - 2**-7)])
    tiles = torch.zeros(8 * 127)
    tiles[: 2 * len(probes)] = torch.cat([probes, -probes])
    tiles = torch.cat([tiles.view(8, 127), torch.full((8, 1), limit)], dim=1)
    inputs.index_k.copy_(tiles)
    inputs.latent[:, :128] = tiles
    inputs.latent[:, 128:256] = 0
    inputs.latent[:, 128] = subject.tensor(
        [limit - 2, limit, limit + 2, -limit / 64, 0, 1e-4, 1e-9, 3e38], torch.float32
    )
    _check_store(scene, step, inputs).check()


GROUP.add("rounding", _rounds, Setup(hadamard=False))
GROUP.add("rounding-fnuz", _rounds, Setup(hadamard=False, fp8=FNUZ))
GROUP.add("rounding-raw", _rounds, Setup(hadamard=False, latent="fp8_raw"))


@GROUP.case()
def paired_and_strided(subject: Subject) -> None:
    """Rows cut out of a fused projection, and each kind of row stored by its own call."""
    scene = Scene(subject, Setup(), _STEP)
    inputs, plan, expected = scene.inputs(_STEP), scene.plan(_STEP), scene.pool.snapshot()
    scene.write(_STEP, inputs, expected)
    fused = torch.cat([inputs.latent[:, 512:], inputs.index_k, inputs.latent[:, :512]], dim=1)
    scene.attn.store(plan, scene.cache, (fused[:, 192:], fused[:, :64].clone()), None)
    scene.attn.store(plan, scene.cache, None, fused[:, 64:192])
    scene.pool.expect(expected)


@GROUP.case()
def slot_outside_cache(subject: Subject) -> None:
    step = Step([63, 10], 2)
    scene = Scene(subject, Setup(), step)
    inputs = scene.inputs(step)
    scene.table[0, 1] = scene.cache.num_slots // 64
    plan = _check_store(scene, step, inputs)
    with checks.raises(CapacityError, "row 0 uses an entry that is outside the cache"):
        plan.check()


def _two_caches(subject: Subject, old: Setup, new: Setup) -> tuple[Scene, Pool, torch.Tensor, torch.Tensor]:
    """A scene with stored rows, an empty pool, those rows' slots, and as many of the pool's."""
    scene, pool = Scene(subject, old, _COPIED), Pool(new, 4 + 64 // new.page_size, subject.device)
    _check_store(scene, _COPIED, scene.inputs(_COPIED))
    src = scene.facts(_COPIED).slots
    return scene, pool, src, subject.permutation(pool.cache.num_slots)[: len(src)]


def copies_bytes(subject: Subject, old: Setup, new: Setup) -> None:
    """Only the places change. A pair with a negative slot is skipped, and on a GPU so is one past its cache."""
    scene, pool, src, dst = _two_caches(subject, old, new)
    expected = pool.snapshot()
    if new.latent:
        expected.put_latent_bytes(dst[4:], scene.pool.latent_bytes(src[4:]))
    if new.index:
        expected.put_index_bytes(dst[4:], scene.pool.index_bytes(src[4:]))
    src, dst = src.long(), dst.int()
    src[0], dst[1] = -1, -1
    src[2], dst[3] = (-2, -2) if src.is_cpu else (2**32 + 1, pool.cache.num_slots)
    subject.replayable(lambda: pool.cache.copy_from(scene.cache, src, dst))()
    pool.expect(expected)


def _copies_values(subject: Subject, old: Setup, new: Setup) -> None:
    """Between flavours no value moves, save by half of fp8's last place among the subnormals."""
    scene, pool, src, dst = _two_caches(subject, old, new)
    pool.cache.copy_from(scene.cache, src, dst)
    for what, got, expected in (
        ("rows", pool.decode_latent(pool.latent_bytes(dst)), scene.pool.decode_latent(scene.pool.latent_bytes(src))),
        ("keys", pool.decode_index(pool.index_bytes(dst)), scene.pool.decode_index(scene.pool.index_bytes(src))),
    ):
        close = (got - expected).abs() <= 2**-17 * expected.abs().amax(1, keepdim=True)
        checks.equal(f"the copied {what}", torch.where(close, expected, got), expected)


def _copies_as_stored(subject: Subject, new: Setup) -> None:
    """From a plain cache come the bytes that `store` would have written."""
    scene, pool, src, dst = _two_caches(subject, _PLAIN, new)
    expected, old = pool.snapshot(), scene.pool
    expected.put_latent_bytes(dst, pool.encode_latent(old.decode_latent(old.latent_bytes(src)).to(new.dtype)))
    expected.put_index_bytes(dst, pool.encode_index(old.decode_index(old.index_bytes(src)).to(new.dtype)))
    pool.cache.copy_from(scene.cache, src, dst)
    pool.expect(expected)


# The named kernels store the rows. The copy itself has no provider, so it is the same for all on one device.
_COPIED, _PLAIN = Step([60, 0], [9, 11]), Setup(latent="plain", index="plain")
_NVIDIA, _MI300X = Setup(fp8=torch.float8_e4m3fn), Setup(fp8=FNUZ, index="fp8_preshuffled", page_size=16)
GROUP.add("copy", copies_bytes, Setup(), Setup())
GROUP.add("copy-graph", copies_bytes, Setup(), Setup(), graph=True)
GROUP.add("copy-plain-to-other-pages", copies_bytes, _PLAIN, replace(_PLAIN, page_size=7, page_gap=4))
GROUP.add("copy-to-preshuffled", copies_bytes, Setup(page_size=1), Setup(index="fp8_preshuffled", page_size=48))
GROUP.add("copy-latent-only", copies_bytes, Setup(latent="fp8_raw"), Setup(latent="fp8_raw", index=None))
GROUP.add("copy-to-fnuz", _copies_values, _NVIDIA, _MI300X)
GROUP.add("copy-from-fnuz", _copies_values, _MI300X, _NVIDIA)
GROUP.add("copy-quantises", _copies_as_stored, Setup())
GROUP.add("copy-quantises-raw-and-preshuffled", _copies_as_stored, replace(_MI300X, latent="fp8_raw"))
