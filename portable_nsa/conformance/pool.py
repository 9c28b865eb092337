"""A cache's bytes, read and written from the documented formats with none of the library's code."""

import copy
import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..cache import Cache
from ..devices import target
from . import checks
from .guards import NAN_BYTE
from .spec import Setup

_ROWS_AT_ONCE = 1 << 15


class Pool:
    """Poisoned pages, and `cache`, which wraps them. Slots are counted from the start of the cache."""

    def __init__(self, setup: Setup, pages: int, device: torch.device) -> None:
        self.setup, self.fp8 = setup, setup.fp8 or target.of(device).fp8
        size, width, item = setup.page_size, setup.latent_dim + setup.rope_dim, setup.dtype.itemsize
        scaled_row = setup.latent_dim + setup.latent_dim // 128 * 4 + setup.rope_dim * 2
        row = {"plain": width * item, "fp8": scaled_row, "fp8_raw": width, None: 0}[setup.latent]
        key = {"plain": setup.index_dim * item, None: 0}.get(setup.index, setup.index_dim + 4)
        self._pages: dict[str, Tensor] = {}
        tensors: list[Tensor | None] = []
        for name, kind, row_bytes in (("latent", setup.latent, row), ("index", setup.index, key)):
            if kind is None:
                tensors.append(None)
                continue
            shape = setup.first_page + pages, size * row_bytes + setup.page_gap
            memory = torch.empty(shape, dtype=torch.uint8, device=device)
            self._pages[name] = memory[setup.first_page :].fill_(NAN_BYTE)
            used = memory[:, : size * row_bytes]
            used = used.view(setup.dtype) if kind == "plain" else used
            tensors.append(used.unflatten(1, (size, -1)) if name == "latent" or kind == "plain" else used)
        self._row_bytes = row
        formats: dict[str, Any] = {"latent_format": setup.latent or "plain", "index_format": setup.index or "plain"}
        formats |= {"hadamard": setup.hadamard, "fp8": self.fp8}
        self.cache = Cache.wrap(
            setup.config, *tensors, page_size=size, power_of_two_scales=not setup.free_scales, **formats
        )

    def snapshot(self) -> "Pool":
        """A copy of the bytes, to work out on what a kernel should do to the original."""
        twin = copy.copy(self)
        twin._pages = {name: pages.clone() for name, pages in self._pages.items()}
        return twin

    def expect(self, expected: "Pool") -> None:
        """Every byte is as in `expected`, the unused ones included."""
        for name, pages in self._pages.items():
            checks.equal(f"cache.{name}[page, byte]", pages, expected._pages[name])

    def latent_bytes(self, slots: Tensor) -> Tensor:
        return self._latent_rows()[self._place(slots)]

    def put_latent_bytes(self, slots: Tensor, rows: Tensor) -> None:
        self._latent_rows()[self._place(slots)] = rows

    def index_bytes(self, slots: Tensor) -> Tensor:
        """Each key's bytes, then those of its scale."""
        return torch.cat([self._pages["index"][self._key_places(part)] for part in slots.split(_ROWS_AT_ONCE)])

    def put_index_bytes(self, slots: Tensor, keys: Tensor) -> None:
        for part, rows in zip(slots.split(_ROWS_AT_ONCE), keys.split(_ROWS_AT_ONCE), strict=True):
            self._pages["index"][self._key_places(part)] = rows

    def encode_latent(self, rows: Tensor, free_scales: bool = False) -> Tensor:
        if self.setup.latent != "fp8":
            return _bytes(rows if self.setup.latent == "plain" else self._cast(rows))
        dim = self.setup.latent_dim
        codes, scales = self._quantise(rows[:, :dim].unflatten(1, (-1, 128)), free_scales)
        return torch.cat([_bytes(codes), _bytes(scales), _bytes(rows[:, dim:].bfloat16())], dim=1)

    def encode_index(self, keys: Tensor, free_scales: bool = False) -> Tensor:
        if self.setup.index == "plain":
            return _bytes(keys)
        if self.setup.hadamard:
            # The cases' values lie on a grid, so these sums are exact in fp32 in any order.
            sums = keys.double() @ _sylvester(keys.shape[1]).to(keys.device)
            rotated = sums.float() * keys.shape[1] ** -0.5
            keys = torch.where(rotated.to(keys.dtype).isfinite(), rotated.to(keys.dtype).float(), rotated)
        codes, scales = self._quantise(keys, free_scales)
        return torch.cat([_bytes(codes), _bytes(scales)], dim=1)

    def decode_latent(self, rows: Tensor) -> Tensor:
        """fp32 [n, latent_dim + rope_dim]."""
        if self.setup.latent != "fp8":
            return rows.view(self.setup.dtype).float() if self.setup.latent == "plain" else self._widen(rows)
        dim = self.setup.latent_dim
        scales = rows.view(torch.float32)[:, dim // 4 : dim // 4 + dim // 128]
        rope = rows.view(torch.bfloat16)[:, (dim + dim // 128 * 4) // 2 :]
        return torch.cat([self._widen(rows[:, :dim]) * scales.repeat_interleave(128, dim=1), rope.float()], dim=1)

    def decode_index(self, keys: Tensor) -> Tensor:
        """fp32 [n, index_dim], still rotated."""
        if self.setup.index == "plain":
            return keys.view(self.setup.dtype).float()
        return self._widen(keys[:, :-4]) * keys.view(torch.float32)[:, -1:]

    def rounded(self, values: Tensor) -> Tensor:
        """The nearest fp8 values, in the dtype that they came in."""
        return self._widen(self._cast(values).view(torch.uint8)).to(values.dtype)

    def _place(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots.long() // self.setup.page_size - self.setup.first_page, slots.long() % self.setup.page_size

    def _latent_rows(self) -> Tensor:
        size = self.setup.page_size
        return self._pages["latent"][:, : size * self._row_bytes].unflatten(1, (size, self._row_bytes))

    def _key_places(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        setup, (page, offset) = self.setup, self._place(slots)
        dim = setup.index_dim * (setup.dtype.itemsize if setup.index == "plain" else 1)
        t, d = torch.arange(setup.page_size, device=slots.device)[:, None], torch.arange(dim, device=slots.device)
        places = t * dim + d
        if setup.index == "fp8_preshuffled":
            places = t // 16 * 16 * dim + d // 16 * 256 + t % 16 * 16 + d % 16
        if setup.index != "plain":
            places = torch.cat([places, setup.page_size * dim + 4 * t + d[:4]], dim=1)
        return page[:, None], places[offset]

    def _quantise(self, rows: Tensor, free_scales: bool) -> tuple[Tensor, Tensor]:
        scales = rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-4).double() / torch.finfo(self.fp8).max
        if not free_scales:
            fraction, exponent = torch.frexp(scales)
            # Division may be a multiplication by the reciprocal, which can land just above an exact power of two.
            scales = (exponent - (fraction < 0.5 + 1e-12).int() + 127 << 23).view(torch.float32)
        return self._cast(rows.float() / scales.float()), scales.float()

    def _cast(self, values: Tensor) -> Tensor:
        limit = torch.finfo(self.fp8).max
        return values.float().clamp(-limit, limit).to(self.fp8)

    def _widen(self, codes: Tensor) -> Tensor:
        return _code_values(self.fp8).to(codes.device)[codes.int()]


@functools.cache
def _code_values(fp8: torch.dtype) -> Tensor:
    """The value of each byte: a sign, four bits of exponent and three of mantissa."""
    bias, nans = (7, (0x7F, 0xFF)) if fp8 == torch.float8_e4m3fn else (8, (0x80,))
    values = []
    for code in range(256):
        exponent, mantissa = code >> 3 & 15, code & 7
        size = math.ldexp(mantissa / 8 + (exponent > 0), max(exponent, 1) - bias)
        values.append(math.nan if code in nans else -size if code & 0x80 else size)
    return torch.tensor(values)


@functools.cache
def _sylvester(size: int) -> Tensor:
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]).double()


def _bytes(rows: Tensor) -> Tensor:
    shape = len(rows), math.prod(rows.shape[1:]) * rows.element_size()
    return rows.contiguous().view(torch.uint8).view(shape) if rows.numel() else rows.new_zeros(shape, dtype=torch.uint8)
