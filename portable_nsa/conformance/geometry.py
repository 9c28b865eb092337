"""A real model's shape and cache layout, and how a case that was written for small ones is refitted to them."""

import dataclasses

from ..config import Config
from ..contract.formats import INDEX_FORMATS, LATENT_FORMATS
from ..errors import InputError
from .spec import Setup, Step

REAL_K = 2048
_USUAL = Setup()
_SHAPE = "heads", "index_heads", "topk", "latent_dim", "rope_dim", "index_dim", "scale"
# The contexts that cases place around their top-k. Shorter ones test the start of a request, and longer ones a limit.
_AROUND_K = range(128, 1 << 16)


@dataclasses.dataclass(frozen=True)
class Geometry:
    model: str
    tp: int
    config: Config  # of one rank
    latent: str = "fp8"
    index: str = "fp8"
    page_size: int = 64

    def __post_init__(self) -> None:
        if rules := ", ".join(self.config._extensions()):
            raise InputError(f"--model: the cases cannot be refitted to {rules}. `-k models/` tests such models")
        LATENT_FORMATS[self.latent].check(self.config)
        INDEX_FORMATS[self.index].check(self.config, self.page_size, _USUAL.hadamard)

    def __str__(self) -> str:
        return f"{self.model}, TP {self.tp}, {self.latent} rows, {self.index} keys, pages of {self.page_size}"

    @property
    def options(self) -> list[str]:
        """Those of `portable-nsa conformance` that ask for it."""
        layout = ["--latent-format", self.latent, "--index-format", self.index, "--page-size", str(self.page_size)]
        return ["--model", self.model, "--tp", str(self.tp), *layout]

    def shift(self, setup: Setup) -> int:
        """How much longer a context must be to lie as near the top-k as it did."""
        return max(0, self.config.topk - setup.topk)

    def refit(self, setup: Setup) -> Setup:
        """It keeps what the case varies, such as the dtype or the strides, and as many rows of scores and far bytes."""
        shift = self.shift(setup)
        fitted = dataclasses.replace(
            setup,
            **{name: getattr(self.config, name) for name in _SHAPE},
            latent=setup.latent and self.latent,
            index=setup.index and self.index,
            page_size=self.page_size,
            capacity=setup.capacity and _lengthened(setup.capacity, shift),
        )
        if setup.workspace_bytes < _USUAL.workspace_bytes:
            fitted = dataclasses.replace(fitted, workspace_bytes=setup.workspace_bytes * (1 + -(-shift // 1024)))
        return dataclasses.replace(fitted, first_page=-(-setup.first_page * _page_bytes(setup) // _page_bytes(fitted)))


def is_usual(setup: Setup) -> bool:
    """Whether a case leaves the geometry alone. One that does not is there to test the geometry that it names."""
    kept = all(getattr(setup, name) == getattr(_USUAL, name) for name in (*_SHAPE, "page_size") if name != "topk")
    formats = setup.latent in (_USUAL.latent, None) and setup.index in (_USUAL.index, None)
    return type(setup) is Setup and kept and formats and setup.topk in (_USUAL.topk, REAL_K)


def lengthened(step: Step, shift: int) -> Step:
    if not shift:
        return step
    return dataclasses.replace(step, prefixes=[_lengthened(prefix, shift) for prefix in step.prefixes])


def _lengthened(positions: int, shift: int) -> int:
    return positions + shift if positions in _AROUND_K else positions


def _page_bytes(setup: Setup) -> int:
    """Of the latent rows, or of the keys where there are none."""
    stored = LATENT_FORMATS[setup.latent] if setup.latent else INDEX_FORMATS[setup.index or "fp8"]
    return setup.page_size * stored.width(setup.config) * (1 if stored.fp8 else setup.dtype.itemsize)
