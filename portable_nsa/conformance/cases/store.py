"""`store` writes exactly the documented bytes, and no others."""

import torch

from ...errors import CapacityError
from ...plan import Plan
from .. import checks
from ..case import Group, Size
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
