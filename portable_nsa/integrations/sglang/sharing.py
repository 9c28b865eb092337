"""When the ranks of tensor-parallel attention share a step's selection."""

import os
from collections.abc import Sequence
from typing import Any

import portable_nsa as nsa

VARIABLE = "PORTABLE_NSA_SHARE"
_MODES = "auto", "always", "never"
_LEAST_GAIN = 3  # times the exchange, which is only estimated

# An H100's seconds for one key of one token, measured at GLM-5's geometry.
_SCORE_A_HEAD, _TOPK = 0.19e-12, 2.3e-12
# Assumed for an all-gather: the seconds that any takes, and the bytes a second that a rank receives.
_LATENCY, _NVLINK, _OTHER_LINK = 40e-6, 200e9, 15e9


def mode() -> str:
    if (chosen := os.environ.get(VARIABLE) or "auto") not in _MODES:
        raise nsa.UnsupportedError(f"expected {VARIABLE} to be one of {', '.join(_MODES)}, got {chosen!r}")
    return chosen


def pays(config: nsa.Config, lengths: Sequence[int], new_lens: Sequence[int], group: Any) -> bool:
    """For a prefill whose requests end at `lengths`. `group` is SGLang's `GroupCoordinator`."""
    ranks, topk = group.world_size, config.topk
    keys = sum(_keys_scored(n, topk) - _keys_scored(n - new, topk) for n, new in zip(lengths, new_lens, strict=True))
    saving = (1 - 1 / ranks) * keys * (config.index_heads * _SCORE_A_HEAD + _TOPK)
    return bool(saving >= _LEAST_GAIN * exchange_seconds(sum(new_lens), topk, ranks, _has_nvlink(group)))


def exchange_seconds(tokens: int, topk: int, ranks: int, nvlink: bool) -> float:
    return _LATENCY + (1 - 1 / ranks) * tokens * topk * 4 / (_NVLINK if nvlink else _OTHER_LINK)


def _keys_scored(length: int, topk: int) -> int:
    """By all of a request's first `length` tokens. Those that see at most `topk` positions score none."""
    return max(0, length * (length + 1) - topk * (topk + 1)) // 2


def _has_nvlink(group: Any) -> bool:
    """SGLang keeps its own all-reduce only for ranks that are fully linked, or for a pair."""
    all_reduce = getattr(group, "ca_comm", None)
    return not getattr(all_reduce, "disabled", True) and getattr(all_reduce, "full_nvlink", True)
