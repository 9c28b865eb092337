"""A model's attention geometry."""

import dataclasses
import math
import numbers
from typing import Any

from .errors import InputError
from .inputs import arguments, pretrained

_PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {"heads": 128, "index_heads": 64, "scale": 0.1352338},
    "glm-5": {"heads": 64, "index_heads": 32, "scale": 0.0625},
}


@dataclasses.dataclass(frozen=True)
class Config:
    """`heads` is this rank's share. `scale` multiplies attention's logits, and never follows from the row's width."""

    heads: int
    index_heads: int
    scale: float
    topk: int = 2048
    latent_dim: int = 512
    rope_dim: int = 64
    index_dim: int = 128

    def __post_init__(self) -> None:
        for name in ("heads", "index_heads", "topk", "latent_dim", "rope_dim", "index_dim"):
            least = 0 if name == "rope_dim" else 1
            object.__setattr__(self, name, arguments.size(name, getattr(self, name), least))
        if not _is_positive_float(self.scale):
            raise InputError(f"scale: expected a positive finite number, got {arguments.describe(self.scale)}")
        object.__setattr__(self, "scale", float(self.scale))

    @classmethod
    def preset(cls, name: str, tp: int = 1) -> "Config":
        """`"deepseek-v3.2"` or `"glm-5"`, for one of `tp` tensor-parallel ranks."""
        arguments.one_of("name", name, _PRESETS)
        return cls(**_PRESETS[name])._shard(tp)

    @classmethod
    def from_pretrained(cls, source: Any, tp: int = 1) -> "Config":
        """From a checkpoint folder, a `config.json`, a dict or a transformers config."""
        return cls(**pretrained.geometry(source))._shard(tp)

    def _shard(self, tp: int) -> "Config":
        if self.heads % arguments.integer("tp", tp, 1):
            raise InputError(f"tp: expected a divisor of the model's {self.heads} heads, got {tp}")
        return dataclasses.replace(self, heads=self.heads // tp)


def _is_positive_float(value: object) -> bool:
    try:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf
    except OverflowError:
        return False
