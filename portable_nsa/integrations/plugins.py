"""What the engines' plugins share: the switch, the choice of kernels, shared selection, refusals and faults."""

import contextlib
import dataclasses
import os
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

import portable_nsa as nsa

SWITCH, KERNELS, SHARE = "PORTABLE_NSA", "PORTABLE_NSA_KERNELS", "PORTABLE_NSA_SHARE"
_OPERATIONS = "plan", "store", "score", "topk", "attend"  # engines accept and commit drafts themselves
_SHARING = "auto", "always", "never"
# An H100's seconds for one key of one token, measured at GLM-5's geometry.
_SCORE_A_HEAD, _TOPK = 0.19e-12, 2.3e-12
# Assumed for an all-gather: the seconds that any takes, and the bytes a second that a rank receives.
_LATENCY, _NVLINK, _OTHER_LINK = 40e-6, 200e9, 15e9
_LEAST_GAIN = 3  # times the exchange, which is only estimated

# By their keys in a checkpoint's config. An engine hands these over only in the architectures that are made for them.
_FEATURES = {
    "index_kpool": "pooled index keys",
    "use_compressed_indexer": "pooled index keys",
    "index_init_tokens": "forced picks",
    "index_local_tokens": "forced picks",
    "ssmax_scaling": "SSMax",
    "indexer_ssmax_scaling": "SSMax",
    "kv_sharing_config": "layers that share a cache",
}
# Any plan of a SparseAttention raises the faults of all its plans.
_PLANS: weakref.WeakKeyDictionary[nsa.SparseAttention, nsa.Plan] = weakref.WeakKeyDictionary()


def switch_on(engine: str, take_over: Callable[[], None]) -> None:
    """Calls `take_over` if the switch is on. A failure is a SystemExit, since an engine may only log an Exception."""
    switch = os.environ.get(SWITCH, "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise SystemExit(f"portable_nsa: expected {SWITCH} to be 1 or 0, got {switch!r}")
    try:
        named_kernels()
        sharing()
        take_over()
    except Exception as error:
        if not isinstance(error, nsa.UnsupportedError):
            traceback.print_exc()
        raise SystemExit(
            f"portable_nsa cannot take over {engine}'s DSA: {error}. Unset {SWITCH} to run without it."
        ) from error


def named_kernels() -> dict[str, str] | None:
    """The variable, in the syntax of `--kernels`: among OPERATION=NAME pairs, a bare name serves the rest."""
    if not (text := os.environ.get(KERNELS)):
        return None
    items = [item.strip().rpartition("=") for item in text.split(",")]
    rest = [name for operation, _, name in items if not operation] or ["auto"]
    if len(rest) > 1:
        raise nsa.UnsupportedError(f"{KERNELS}: expected one name, or OPERATION=NAME pairs, got {text!r}")
    choice = dict.fromkeys(_OPERATIONS, rest[0]) | {operation: name for operation, _, name in items if operation}
    try:
        nsa.SparseAttention(nsa.Config.preset("glm-5"), device="cpu", kernels=choice)
    except nsa.InputError as error:
        raise nsa.UnsupportedError(f"{KERNELS}: {error}") from None
    return choice


def choose_kernels(
    config: nsa.Config, layout: Mapping[str, Any], fp8_attention: str | None, **settings: Any
) -> dict[str, str]:
    """The user's kernels, or else none, which is `auto`. It raises if the user's cannot serve a cache of `layout`.

    `fp8_attention` names a provider that computes in fp8, where the engine's own kernel would. It is tried first.
    """
    if choice := named_kernels():
        try:
            _try(config, layout, kernels=choice, **settings)
        except nsa.UnsupportedError as error:
            raise nsa.UnsupportedError(f"{KERNELS}={os.environ[KERNELS]} cannot serve this launch: {error}") from None
        return choice
    if fp8_attention:
        with contextlib.suppress(nsa.UnsupportedError):
            _try(config, layout, kernels={"attend": fp8_attention}, **settings)
            return {"attend": fp8_attention}
    return {}


def in_words(choice: Mapping[str, str]) -> str:
    return ",".join(f"{operation}={name}" for operation, name in choice.items() if name != "auto") or "auto"


def _try(config: nsa.Config, layout: Mapping[str, Any], **settings: Any) -> None:
    """Takes a decode and a prefill step of padding through a cache of one page."""
    attn = nsa.SparseAttention(config, **settings)
    cache = nsa.Cache.allocate(config, 1, device=attn.device, **layout)
    table = torch.zeros(1, 2 * config.max_picks // cache.page_size + 1, dtype=torch.int32, device=attn.device)
    row, heads = config.latent_dim + config.rope_dim, config.index_heads
    shapes = (config.heads, row), (row,), (heads, config.index_dim), (config.index_dim,), (heads,)
    for tokens in (1, 16):
        plan = attn.plan(nsa.Batch.extend(table, [-1], [tokens], page_size=cache.page_size))
        attn(plan, cache, *(table.new_zeros(tokens, *shape, dtype=cache.layout.dtype) for shape in shapes))


def sharing() -> str:
    """When the ranks of tensor-parallel attention share a step's selection."""
    if (mode := os.environ.get(SHARE) or "auto") not in _SHARING:
        raise nsa.UnsupportedError(f"expected {SHARE} to be one of {', '.join(_SHARING)}, got {mode!r}")
    return mode


def sharing_pays(config: nsa.Config, prefills: Collection[tuple[int, int]], ranks: int, nvlink: bool) -> bool:
    """For prefills given as their lengths, with the new tokens, and those tokens."""

    def scored(length: int) -> int:
        """Keys, by a request's first `length` tokens. Those that see at most `topk` positions score none."""
        return max(0, length * (length + 1) - config.topk * (config.topk + 1)) // 2

    keys = sum(scored(length) - scored(length - new) for length, new in prefills)
    saving = (1 - 1 / ranks) * keys * (config.index_heads * _SCORE_A_HEAD + _TOPK)
    return saving >= _LEAST_GAIN * exchange_seconds(sum(new for _, new in prefills), config.topk, ranks, nvlink)


def exchange_seconds(tokens: int, topk: int, ranks: int, nvlink: bool) -> float:
    return _LATENCY + (1 - 1 / ranks) * tokens * topk * 4 / (_NVLINK if nvlink else _OTHER_LINK)


def config(model: Any, tp: int = 1, without: Collection[str] = ()) -> nsa.Config:
    """From a transformers config. The engine rotates and has the scale, so the reader need not judge the RoPE block."""
    left_out = dict.fromkeys(("rope_parameters", "rope_scaling", *without))
    return nsa.Config.from_pretrained(model.to_dict() | left_out, tp=tp)


def model_objections(model: Any, architectures: Collection[str]) -> Iterator[str]:
    if (architecture := (model.architectures or ["model without an architecture"])[0]) in architectures:
        yield from rule_objections(model)
    else:
        yield f"the model is a {architecture}, not one of {', '.join(architectures)}"


def rule_objections(model: Any, served: Collection[str] = (), without: Collection[str] = ()) -> Iterator[str]:
    """To all that the config asks for beyond DeepSeek-V3.2's rules, but for the `served` keys."""
    if asked := [key for key in _FEATURES if _asks(model, key) and key not in served]:
        yield from (f"the model's {key} asks for {_FEATURES[key]}" for key in asked)
        return
    try:
        geometry = config(model, without=without)
    except nsa.InputError as error:
        yield str(error)
        return
    for field in () if served else dataclasses.fields(geometry):  # further rules need further calls
        if field.kw_only and (value := getattr(geometry, field.name)) != field.default:
            yield f"the model selects with {field.name}={value}, which the plugin does not serve"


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


def raise_faults(attn: nsa.SparseAttention | None = None) -> None:
    """Any that the device has reported for `attn`, or for all that are watched. It neither waits nor launches."""
    for watched in list(_PLANS) if attn is None else [attn]:
        if watched in _PLANS:
            _PLANS[watched].check(wait=False)
