"""A model's attention geometry, for one kind of layer and layer by layer."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

from .errors import InputError
from .inputs import arguments, layers, pretrained

_PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {"heads": 128, "index_heads": 64, "scale": 0.1352338},
    "glm-5": {"heads": 64, "index_heads": 32, "scale": 0.0625},
}
_V4: dict[str, Any] = {"heads": 64, "scale": 512**-0.5, "topk": 512, "rope_dim": 0, "window": 128}
# These models have several kinds of layer. The preset is the kind that uses the most of the library.
_EXTENDED_PRESETS: dict[str, dict[str, Any]] = {
    "glm-5.3-flash": {"heads": 64, "index_heads": 32, "scale": 0.0625, "topk": 512, "rope_dim": 0, "pool": 4},
    "deepseek-v4": _V4 | {"index_heads": 64, "stride": 4, "overlap": True},
    "deepseek-v4.1": _V4 | {"index_heads": 32, "blocks": 2048},
}
_MAY_BE_ZERO = ("rope_dim", "initial", "local", "window", "blocks")
_MAX_RATIO = 256  # a page holds at least one group


@dataclasses.dataclass(frozen=True)
class Config:
    """`heads` is this rank's share. `scale` multiplies attention's logits, and never follows from the row's width.

    The keyword-only fields are off for DeepSeek-V3.2 and GLM-5. docs/compression.md gives their rules.
    """

    heads: int
    index_heads: int
    scale: float
    topk: int = 2048  # index keys that are picked by their scores. With a window, 0 is a layer without an indexer
    latent_dim: int = 512
    rope_dim: int = 64
    index_dim: int = 128
    _: dataclasses.KW_ONLY
    stride: int = 1  # tokens to a latent row, and to its key
    pool: int = 1  # latent rows to an index key
    overlap: bool = False  # whether pooling a group also takes in the group before it
    initial: int = 0  # the first rows, which are picked without a score
    local: int = 0  # the latest rows, likewise
    window: int = 0  # the latest tokens, whose own rows join the softmax
    blocks: int = 0  # candidate blocks, within which later layers select
    block_size: int = 8  # keys in one of them

    def __post_init__(self) -> None:
        optional = (*_MAY_BE_ZERO, "topk") if arguments.size("window", self.window, 0) else _MAY_BE_ZERO
        for name in (field.name for field in dataclasses.fields(self) if field.type is int):
            object.__setattr__(self, name, arguments.size(name, getattr(self, name), int(name not in optional)))
        if not _is_positive_float(self.scale):
            raise InputError(f"scale: expected a positive finite number, got {arguments.describe(self.scale)}")
        object.__setattr__(self, "scale", float(self.scale))
        arguments.one_of("overlap", self.overlap, (True, False))
        self._check_together()

    @classmethod
    def preset(cls, name: str, tp: int = 1) -> "Config":
        """A model by its name, such as `"deepseek-v3.2"` or `"glm-5"`, for one of `tp` tensor-parallel ranks."""
        presets = _PRESETS | _EXTENDED_PRESETS
        arguments.one_of("name", name, presets)
        return cls(**presets[name])._shard(tp)

    @classmethod
    def from_pretrained(cls, source: Any, tp: int = 1) -> "Config":
        """From a checkpoint folder, a `config.json`, a dict or a transformers config, if its layers select alike."""
        return cls(**pretrained.one_geometry(source))._shard(tp)

    @classmethod
    def layers(cls, source: Any, tp: int = 1) -> "list[Layer]":
        """Each attention layer of the same sources, in order. Draft layers are not among them."""
        return [
            Layer(cls(**geometry)._shard(tp) if geometry else None, **sources)
            for geometry, sources in layers.read(source)
        ]

    @property
    def ratio(self) -> int:
        """Tokens in a group: those that `SparseAttention.pool` makes into one row or key."""
        return self.stride * self.pool

    @property
    def max_picks(self) -> int:
        """The width of what `SparseAttention.select` returns."""
        return self.initial + self.topk * self.pool + self.local + self.pool - 1

    @property
    def sliding(self) -> "Config":
        """The window alone, with a row for each token and no index. A window's cache is made for this."""
        if not self.window:
            raise InputError("window: expected a Config that has one, got 0")
        return dataclasses.replace(self._basic(), topk=0, window=self.window)

    def _basic(self) -> "Config":
        """The same sizes by DeepSeek-V3.2's rules, which are all that the kernels of a layer know."""
        sizes = self.latent_dim, self.rope_dim, self.index_dim
        return Config(self.heads, self.index_heads, self.scale, self.topk or self.window or 1, *sizes)

    def _extensions(self) -> list[str]:
        """The rules that it adds to DeepSeek-V3.2's."""
        off = {"stride": 1, "pool": 1, "initial": 0, "local": 0, "window": 0, "blocks": 0}
        return [f"{name}={getattr(self, name)}" for name, value in off.items() if getattr(self, name) != value]

    def _check_together(self) -> None:
        expands = self.pool > 1 or self.initial or self.local
        for name, wrong, expected in (
            ("topk", not self.topk and (expands or self.blocks), "at least 1 beside pool, initial, local or blocks"),
            ("topk", self.max_picks >= 2**31, "fewer than 2^31 picks in all"),
            ("stride", self.stride > 1 and expands, "1 beside pool, initial or local"),
            ("window", self.stride > 1 and not self.window, "one beside a stride, for tokens that no row covers yet"),
            ("blocks", self.blocks and expands, "0 beside pool, initial or local"),
            ("stride" if self.stride > 1 else "pool", self.ratio > _MAX_RATIO, f"at most {_MAX_RATIO}"),
            ("overlap", self.overlap and self.ratio == 1, "False without a stride or a pool"),
            ("initial", self.initial % self.pool, f"a multiple of pool={self.pool}"),
            ("blocks", 0 < self.blocks * self.block_size < self.topk, f"enough to hold topk={self.topk} keys"),
            ("block_size", self.block_size not in (1, 2, 4, 8, 16, 32, 64, 128), "a power of two up to 128"),
        ):
            if wrong:
                raise InputError(f"{name}: expected {expected}, got {getattr(self, name)}")

    def _shard(self, tp: int) -> "Config":
        if self.heads % arguments.integer("tp", tp, 1):
            raise InputError(f"tp: expected a divisor of the model's {self.heads} heads, got {tp}")
        return dataclasses.replace(self, heads=self.heads // tp)


class Layer(NamedTuple):
    """One layer of a checkpoint. Each number names the layer that makes what this one uses, and may be its own."""

    config: Config | None  # None for another kind of attention, such as a linear one
    rows: int | None = None  # latent rows. A window beside them is always the layer's own
    keys: int | None = None  # the index keys that it scores; None if it does not select
    picks: int | None = None  # None if it attends without any
    blocks: int | None = None  # the candidate blocks that it writes, or selects within


def _is_positive_float(value: object) -> bool:
    try:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf
    except OverflowError:
        return False
