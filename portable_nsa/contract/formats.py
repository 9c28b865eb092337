"""The cache's formats, one record each. docs/cache.md fixes their bytes."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import Config
from ..errors import InputError

FP8_FLAVOURS = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
SCALE_TILE = 128
SHUFFLE_TILE = 16


class Layout(NamedTuple):
    """What a cache's bytes mean. A format is None where the cache lacks that tensor."""

    page_size: int
    latent_format: str | None
    index_format: str | None
    dtype: torch.dtype | None  # None: wrapped fp8 bytes, which serve inputs of any dtype
    fp8: torch.dtype
    hadamard: bool


@dataclasses.dataclass(frozen=True)
class LatentFormat:
    name: str
    fp8: bool = False  # whether values are fp8 codes, and not of the inputs' dtype
    scale_tile: int = 0  # latent values that share an fp32 scale. With scales, the rotary values are bf16

    def width(self, config: Config) -> int:
        """The elements of a row, which in fp8 are bytes."""
        if self.scale_tile:
            return config.latent_dim + 4 * (config.latent_dim // self.scale_tile) + 2 * config.rope_dim
        return config.latent_dim + config.rope_dim

    def dtype(self, inputs: torch.dtype, flavour: torch.dtype) -> torch.dtype:
        return torch.uint8 if self.scale_tile else flavour if self.fp8 else inputs

    def check(self, config: Config) -> None:
        if self.scale_tile and (config.latent_dim % self.scale_tile or config.rope_dim % 2):
            raise InputError(
                f"latent_format: '{self.name}' needs a latent_dim divisible by {self.scale_tile} and an even rope_dim, "
                f"got {config.latent_dim} and {config.rope_dim}"
            )


@dataclasses.dataclass(frozen=True)
class IndexFormat:
    name: str
    fp8: bool = False  # whether a page is all its keys' codes, and then an fp32 scale for each
    shuffle_tile: int = 0  # keys, and values of a key, in one tile of codes

    def width(self, config: Config) -> int:
        """The elements that a key takes, which in fp8 are bytes."""
        return config.index_dim + 4 * self.fp8

    def fields(self, config: Config, pages: Tensor, page_size: int) -> list[Tensor]:
        """Plain keys, or codes and scales, as views indexed `[page, offset // n, offset % n]` by their third size n."""
        if not self.fp8:
            return [pages.unsqueeze(1)]
        dim, tile = config.index_dim, self.shuffle_tile
        codes, scales = pages.split([page_size * dim, page_size * 4], dim=1)
        if tile:
            codes = codes.unflatten(1, (page_size // tile, dim // tile, tile, tile)).transpose(2, 3)
        else:
            codes = codes.unflatten(1, (1, page_size, dim))
        return [codes, scales.unflatten(1, (1, page_size, 4))]

    def check(self, config: Config, page_size: int, hadamard: bool) -> None:
        dim, tile = config.index_dim, self.shuffle_tile
        if self.fp8 and dim % 4:
            raise InputError(f"index_format: '{self.name}' needs an index_dim divisible by 4, got {dim}")
        if self.fp8 and hadamard and dim.bit_count() != 1:
            raise InputError(f"hadamard: needs an index_dim that is a power of two, got {dim}")
        if tile and (page_size % tile or dim % tile):
            raise InputError(
                f"index_format: '{self.name}' needs a page_size and an index_dim divisible by {tile}, "
                f"got {page_size} and {dim}"
            )


_LATENT = LatentFormat("plain"), LatentFormat("fp8", True, SCALE_TILE), LatentFormat("fp8_raw", True)
_INDEX = IndexFormat("plain"), IndexFormat("fp8", True), IndexFormat("fp8_preshuffled", True, SHUFFLE_TILE)
LATENT_FORMATS = {each.name: each for each in _LATENT}
INDEX_FORMATS = {each.name: each for each in _INDEX}
