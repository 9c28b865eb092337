"""Which kernels serve a launch: the user's choice, or else `auto` at the precision that SGLang would use."""

import os
from collections.abc import Mapping
from typing import Any

import torch

import portable_nsa as nsa

VARIABLE = "PORTABLE_NSA_KERNELS"
_OPERATIONS = "plan", "store", "score", "topk", "attend"  # SGLang accepts and commits drafts itself
_FP8_ATTENTION = {"trtllm": "trtllm-fp8", "prims_ts": "trtllm-fp8"}  # by SGLang's name for its kernel


def named() -> dict[str, str] | None:
    """The variable, in the syntax of `--kernels`: among OPERATION=NAME pairs, a bare name serves the rest."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    items = [item.strip().rpartition("=") for item in text.split(",")]
    rest = [name for operation, _, name in items if not operation] or ["auto"]
    if len(rest) > 1:
        raise nsa.UnsupportedError(f"{VARIABLE}: expected one name, or OPERATION=NAME pairs, got {text!r}")
    choice = dict.fromkeys(_OPERATIONS, rest[0]) | {operation: name for operation, _, name in items if operation}
    try:
        nsa.SparseAttention(nsa.Config.preset("glm-5"), device="cpu", kernels=choice)
    except nsa.InputError as error:
        raise nsa.UnsupportedError(f"{VARIABLE}: {error}") from None
    return choice


def choose(config: nsa.Config, layout: Mapping[str, Any], sglangs: str | None, **settings: Any) -> dict[str, str]:
    """`sglangs` is its --dsa-decode-backend. It raises if the user's choice cannot serve a cache of this layout."""
    if choice := named():
        if refusal := _refusal(config, layout, kernels=choice, **settings):
            raise nsa.UnsupportedError(f"{VARIABLE}={os.environ[VARIABLE]} cannot serve this launch: {refusal}")
        return choice
    if layout["latent_format"] == "fp8_raw" and sglangs in _FP8_ATTENTION:
        choice = {"attend": _FP8_ATTENTION[sglangs]}
        if not _refusal(config, layout, kernels=choice, **settings):
            return choice
    return {}


def serving(explanation: str) -> dict[str, str]:
    """The provider of each operation, from what `explain` returned."""
    return dict(line.split(": ", 1) for line in explanation.splitlines() if not line.startswith(" "))


def _refusal(config: nsa.Config, layout: Mapping[str, Any], device: torch.device, **settings: Any) -> str | None:
    """Takes a decode and a prefill step of padding through a cache of one page."""
    cache = nsa.Cache.allocate(config, 1, device=device, **layout)
    table = torch.zeros(1, 2 * config.topk // cache.page_size + 1, dtype=torch.int32, device=device)
    row = config.latent_dim + config.rope_dim
    shapes = (config.heads, row), (row,), (config.index_heads, config.index_dim), (config.index_dim,)
    try:
        attn = nsa.SparseAttention(config, device=device, **settings)
        for tokens in (1, 16):
            plan = attn.plan(nsa.Batch.extend(table, [-1], [tokens], page_size=cache.page_size))
            inputs = (table.new_zeros(tokens, *shape, dtype=torch.bfloat16) for shape in (*shapes, shapes[2][:1]))
            attn(plan, cache, *inputs)
    except nsa.UnsupportedError as error:
        return str(error)
    return None
