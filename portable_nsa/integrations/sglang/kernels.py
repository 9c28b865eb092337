"""Which kernels serve a launch: the user's choice, or else `auto` at the precision that SGLang would use."""

from collections.abc import Mapping
from typing import Any

import portable_nsa as nsa

from .. import plugins

_FP8_ATTENTION = {"trtllm": "trtllm-fp8", "prims_ts": "trtllm-fp8"}  # by SGLang's name for its kernel


def choose(config: nsa.Config, layout: Mapping[str, Any], sglangs: str | None, **settings: Any) -> dict[str, str]:
    """`sglangs` is its --dsa-decode-backend."""
    fp8_attention = _FP8_ATTENTION.get(sglangs or "") if layout["latent_format"] == "fp8_raw" else None
    return plugins.choose_kernels(config, layout, fp8_attention, **settings)


def serving(explanation: str) -> dict[str, str]:
    """The provider of each operation, from what `explain` returned."""
    return dict(line.split(": ", 1) for line in explanation.splitlines() if not line.startswith(" "))
