"""What the engines' plugins share: the switch, the choice of kernels, refusals, and hearing of faults."""

import os
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import portable_nsa as nsa

SWITCH, KERNELS = "PORTABLE_NSA", "PORTABLE_NSA_KERNELS"

# By their keys in a checkpoint's config. The engines' code for plain DSA has no way to hand these over.
_FEATURES = {
    "index_kpool": "pooled index keys",
    "index_init_tokens": "forced picks",
    "index_local_tokens": "forced picks",
    "ssmax_scaling": "SSMax",
    "indexer_ssmax_scaling": "SSMax",
    "kv_sharing_config": "layers that share a cache",
}
# Any plan of a SparseAttention raises the faults of all its plans.
_PLANS: weakref.WeakKeyDictionary[nsa.SparseAttention, nsa.Plan] = weakref.WeakKeyDictionary()


def switch_on(engine: str, versions: Collection[str], take_over: Callable[[], None]) -> None:
    """Calls `take_over` if the switch is on. A failure is a SystemExit, since an engine may only log an Exception."""
    switch = os.environ.get(SWITCH, "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise SystemExit(f"portable_nsa: expected {SWITCH} to be 1 or 0, got {switch!r}")
    try:
        version = __import__(engine.lower()).__version__
        if version.partition("+")[0] not in versions:
            raise nsa.UnsupportedError(f"it supports {engine} {' and '.join(versions)}, but this is {version}")
        kernels()
        take_over()
    except Exception as error:
        if not isinstance(error, nsa.UnsupportedError):
            traceback.print_exc()
        raise SystemExit(
            f"portable_nsa cannot take over {engine}'s DSA: {error}. Unset {SWITCH} to run without it."
        ) from error


def kernels() -> str:
    choice = os.environ.get(KERNELS) or "auto"
    try:
        nsa.SparseAttention(nsa.Config.preset("glm-5"), device="cpu", kernels=choice)
    except nsa.InputError as error:
        raise nsa.UnsupportedError(f"{KERNELS}: {error}") from None
    return choice


def config(model: Any, tp: int = 1) -> nsa.Config:
    """From a transformers config. The engine rotates and has the scale, so the reader need not judge the RoPE block."""
    return nsa.Config.from_pretrained(model.to_dict() | {"rope_parameters": None, "rope_scaling": None}, tp=tp)


def model_objections(model: Any, architectures: Collection[str]) -> Iterator[str]:
    if (architecture := (model.architectures or ["model without an architecture"])[0]) not in architectures:
        yield f"the model is a {architecture}, not one of {', '.join(architectures)}"
        return
    if features := [f"the model's {key} asks for {what}" for key, what in _FEATURES.items() if _asks(model, key)]:
        yield from features
        return
    try:
        config(model)
    except nsa.InputError as error:
        yield str(error)


def _asks(model: Any, key: str) -> bool:
    value = getattr(model, key, None)
    return bool(value) and (key, value) != ("index_kpool", 1)


def refuse(reasons: Iterable[str]) -> None:
    """Raises for all of them at once, if there are any."""
    if found := list(reasons):
        heading = f"portable_nsa cannot serve this launch. Change it, or unset {SWITCH}:"
        raise nsa.UnsupportedError("\n  ".join([heading, *found]))


def watch(attn: nsa.SparseAttention, plan: nsa.Plan) -> None:
    _PLANS[attn] = plan


def raise_faults() -> None:
    """Any that the device has reported for a watched SparseAttention. It neither waits nor launches."""
    for plan in list(_PLANS.values()):
        plan.check(wait=False)
