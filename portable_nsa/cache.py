"""One layer's paged latent rows and index keys."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import arguments, commits, overlaps, target
from .config import Config
from .errors import CapacityError, InputError

LATENT_FORMATS = ("plain", "fp8", "fp8_raw")
INDEX_FORMATS = ("plain", "fp8", "fp8_preshuffled")
FP8_FLAVOURS = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
MAX_PAGE_SIZE = 256
MAX_SLOTS = 2**31 - 1
SCALE_TILE = 128  # latent values that share one scale
SHUFFLE_TILE = 16  # keys, and values of a key, in one preshuffled tile


class Layout(NamedTuple):
    """All that a kernel's support can depend on. A format is None where the cache lacks that tensor."""

    page_size: int
    latent_format: str | None
    index_format: str | None
    dtype: torch.dtype | None  # None: wrapped fp8 bytes, which serve inputs of any dtype
    hadamard: bool
    fp8: torch.dtype
    latent_alignment: int  # bytes, up to 16, that divide the address of every latent row
    index_alignment: int  # the same for every index page, and every plain index row
    latent_contiguous: bool = True
    far: tuple[str, ...] = ()  # of "latent" and "index", those that reach past a signed 32-bit offset


class Cache(arguments.Fixed):
    """One layer's latent rows and index keys, made by `allocate` or `wrap`. A slot is `page * page_size + offset`.

    docs/cache.md fixes the bytes of each format.
    """

    def __init__(
        self,
        config: Config,
        latent: Tensor | None,
        index: Tensor | None,
        *,
        page_size: int,
        latent_format: str,
        index_format: str,
        hadamard: bool,
        fp8: torch.dtype | None,
        dtype: torch.dtype | None,
    ) -> None:
        page_size = _check_formats(config, page_size, latent_format, index_format, hadamard)
        self.config, self.page_size, self.latent, self.index = config, page_size, latent, index
        # Kernels use these views: [pages, page_size, row] of bytes or plain values; fp8 index pages are [pages, bytes].
        self._latent = None if latent is None else _latent_pages(config, latent, page_size, latent_format)
        self._index = None if index is None else _index_pages(config, index, page_size, index_format)
        views = [view for view in (self._latent, self._index) if view is not None]
        if not views:
            raise InputError("latent, index: expected at least one tensor, got None for both")
        _check_distinct("latent", self._latent)
        _check_distinct("index", self._index)
        if views[0].device != views[-1].device:
            raise InputError(f"index: expected a tensor on {views[0].device}, like latent, got {views[-1].device}")
        if len(views) == 2 and overlaps.between(*views):
            raise InputError("index: expected memory of its own, got some of latent's")
        self.device = views[0].device
        self._commits = commits.Ledger()
        self.num_slots = min(view.shape[0] for view in views) * page_size
        if not 0 < self.num_slots <= MAX_SLOTS:
            raise InputError(f"latent, index: expected 1 to {MAX_SLOTS} slots, got {self.num_slots}")
        plain = [view.dtype for view in views if view.dtype != torch.uint8]
        if len(set(plain)) > 1:
            raise InputError(f"index: expected {plain[0]}, like latent, got {plain[1]}")
        self._layout = Layout(
            page_size,
            None if latent is None else latent_format,
            None if index is None else index_format,
            plain[0] if plain else dtype,
            hadamard and index_format != "plain",
            _flavour(fp8, latent, index, self.device),
            _alignment(self._latent),
            _alignment(self._index),
            self._latent is None or self._latent.is_contiguous(),
            tuple(name for name, pages in (("latent", self._latent), ("index", self._index)) if _is_far(pages)),
        )
        self._form = arguments.form(config, self.device, self._layout, self.num_slots, *map(Tensor.stride, views))

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, since pickle would part the kernels' views from `latent` and `index`."""
        layout = self._layout
        state = {name: getattr(self, name) for name in ("config", "latent", "index", "page_size")}
        state.update(latent_format=layout.latent_format or "plain", index_format=layout.index_format or "plain")
        return state | {"hadamard": layout.hadamard, "fp8": layout.fp8, "dtype": layout.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Cache.__init__(self, **state)

    def __repr__(self) -> str:
        layout = self._layout
        return (
            f"Cache(num_slots={self.num_slots}, page_size={self.page_size}, latent_format={layout.latent_format!r}, "
            f"index_format={layout.index_format!r}, hadamard={layout.hadamard}, device='{self.device}')"
        )

    @classmethod
    def allocate(
        cls,
        config: Config,
        pages: int,
        *,
        page_size: int = 64,
        latent_format: str = "fp8",
        index_format: str = "fp8",
        dtype: torch.dtype = torch.bfloat16,
        hadamard: bool = True,
        fp8: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "Cache":
        """A zeroed cache for inputs of `dtype`. `fp8` defaults to the flavour of the device's architecture."""
        page_size = _check_formats(config, page_size, latent_format, index_format, hadamard)
        pages = arguments.integer("pages", pages, 1, MAX_SLOTS // page_size)
        arguments.one_of("dtype", dtype, arguments.FLOAT_DTYPES)
        device = arguments.resolve_device(device)
        fp8 = _flavour(fp8, None, None, device)
        latent_dtype = {"plain": dtype, "fp8": torch.uint8, "fp8_raw": fp8}[latent_format]
        latent = torch.zeros(pages, page_size, _latent_width(config, latent_format), dtype=latent_dtype, device=device)
        if index_format == "plain":
            index = torch.zeros(pages, page_size, config.index_dim, dtype=dtype, device=device)
        else:
            index = torch.zeros(pages, page_size * (config.index_dim + 4), dtype=torch.uint8, device=device)
        return cls(
            config,
            latent,
            index,
            page_size=page_size,
            latent_format=latent_format,
            index_format=index_format,
            hadamard=hadamard,
            fp8=fp8,
            dtype=dtype,
        )

    @classmethod
    def wrap(
        cls,
        config: Config,
        latent: Tensor | None,
        index: Tensor | None,
        *,
        page_size: int,
        latent_format: str,
        index_format: str,
        hadamard: bool,
        fp8: torch.dtype | None = None,
    ) -> "Cache":
        """An engine's own tensors, never copied. `fp8` defaults to their dtype if that is fp8, else to the device's."""
        return cls(
            config,
            latent,
            index,
            page_size=page_size,
            latent_format=latent_format,
            index_format=index_format,
            hadamard=hadamard,
            fp8=fp8,
            dtype=None,
        )

    def move(self, src_slots: arguments.Integers, dst_slots: arguments.Integers) -> None:
        """Copies both kinds of row, reading all before it writes. A pair with a negative slot is skipped.

        A slot past the cache raises if it is on the host, and is skipped if it is on the device.
        Where several rows go to one slot, the last wins.
        """
        src = arguments.integers("src_slots", src_slots)
        dst = arguments.integers("dst_slots", dst_slots, length=len(src))
        self._check_unmoved()
        if not len(src):
            return
        src, dst = self._device_slots("src_slots", src), self._device_slots("dst_slots", dst)
        src, dst = _settle_moves(src, dst, self.num_slots)
        for field in self._fields():
            place = field.shape[2]
            read, write = ((s // self.page_size, s % self.page_size // place, s % place) for s in (src, dst))
            with torch.inference_mode():  # the tensors may have been made in it
                field[write] = field[read]

    def _check_unmoved(self) -> None:
        """`set_`, or assigning `.data`, would part a tensor from the view that the kernels use."""
        for name, tensor, view in (("latent", self.latent, self._latent), ("index", self.index, self._index)):
            if tensor is not None and view is not None and not 0 != tensor.data_ptr() == view.data_ptr():
                raise InputError(f"cache: its {name} tensor has been freed or given other memory. Wrap it again")

    def _device_slots(self, name: str, slots: Tensor) -> Tensor:
        if slots.is_cpu and (last := int(slots.max())) >= self.num_slots:
            raise CapacityError(f"{name}: slot {last} needs a cache of {last + 1} slots, got {self.num_slots}")
        return arguments.on_device(name, slots, self.device).long()

    def _fields(self) -> list[Tensor]:
        """Every stored field, as a view indexed `[page, offset // n, offset % n]`, n being its third size."""
        return ([] if self._latent is None else [self._latent.unsqueeze(1)]) + self._index_fields()

    def _index_fields(self) -> list[Tensor]:
        """Plain keys, or the bytes of fp8 keys and of their scales, indexed as in `_fields`."""
        if self._index is None:
            return []
        if self._layout.index_format == "plain":
            return [self._index.unsqueeze(1)]
        size, dim, tile = self.page_size, self.config.index_dim, SHUFFLE_TILE
        keys, scales = self._index.split([size * dim, size * 4], dim=1)
        if self._layout.index_format == "fp8":
            keys = keys.unflatten(1, (1, size, dim))
        else:
            keys = keys.unflatten(1, (size // tile, dim // tile, tile, tile)).transpose(2, 3)
        return [keys, scales.unflatten(1, (1, size, 4))]


def _settle_moves(src: Tensor, dst: Tensor, num_slots: int) -> tuple[Tensor, Tensor]:
    """Moves that can all run at once. Dropping one would wait for the device, so it repeats a real one instead."""
    real = (src >= 0) & (src < num_slots) & (dst >= 0) & (dst < num_slots)
    dst, order = torch.where(real, dst, -1).sort(stable=True)
    winner = torch.searchsorted(dst, torch.where(dst < 0, dst[-1:], dst), right=True) - 1
    dst = dst[winner]
    return torch.where(dst < 0, 0, src[order[winner]]), dst.clamp(min=0)


def _check_formats(config: Config, page_size: int, latent_format: str, index_format: str, hadamard: bool) -> int:
    arguments.instance("config", config, Config)
    page_size = arguments.integer("page_size", page_size, 1, MAX_PAGE_SIZE)
    arguments.one_of("latent_format", latent_format, LATENT_FORMATS)
    arguments.one_of("index_format", index_format, INDEX_FORMATS)
    arguments.one_of("hadamard", hadamard, (True, False))
    dim = config.index_dim
    if latent_format == "fp8" and (config.latent_dim % SCALE_TILE or config.rope_dim % 2):
        raise InputError(
            f"latent_format: 'fp8' needs a latent_dim divisible by {SCALE_TILE} and an even rope_dim, "
            f"got {config.latent_dim} and {config.rope_dim}"
        )
    if index_format != "plain" and dim % 4:
        raise InputError(f"index_format: '{index_format}' needs an index_dim divisible by 4, got {dim}")
    if index_format != "plain" and hadamard and dim.bit_count() != 1:
        raise InputError(f"hadamard: needs an index_dim that is a power of two, got {dim}")
    if index_format == "fp8_preshuffled" and (page_size % SHUFFLE_TILE or dim % SHUFFLE_TILE):
        raise InputError(
            f"index_format: 'fp8_preshuffled' needs a page_size and an index_dim divisible by {SHUFFLE_TILE}, "
            f"got {page_size} and {dim}"
        )
    return page_size


def _latent_width(config: Config, latent_format: str) -> int:
    if latent_format == "fp8":
        return config.latent_dim + 4 * (config.latent_dim // SCALE_TILE) + 2 * config.rope_dim
    return config.latent_dim + config.rope_dim


def _latent_pages(config: Config, latent: Tensor, page_size: int, latent_format: str) -> Tensor:
    values = _values("latent", latent, latent_format)
    pages = _rows_as_pages("latent", values, page_size, _latent_width(config, latent_format), latent_format)
    return _with_aligned_scales("latent", pages) if latent_format == "fp8" else pages


def _index_pages(config: Config, index: Tensor, page_size: int, index_format: str) -> Tensor:
    values = _values("index", index, index_format)
    if index_format == "plain":
        return _rows_as_pages("index", values, page_size, config.index_dim, index_format)
    page_bytes = page_size * (config.index_dim + 4)
    if values.dim() < 2 or math.prod(values.shape[1:]) != page_bytes or not values[:1].is_contiguous():
        raise InputError(
            f"index: expected [pages, {page_bytes}] with contiguous pages for format '{index_format}' and "
            f"page_size {page_size}, got {arguments.describe(index)} with strides {list(index.stride())}"
        )
    return _with_aligned_scales("index", values.view(values.shape[0], page_bytes))


def _values(name: str, tensor: Tensor, format_name: str) -> Tensor:
    """Plain values as they are, and fp8 as bytes."""
    dtypes = arguments.FLOAT_DTYPES if format_name == "plain" else (torch.uint8, *FP8_FLAVOURS)
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        raise InputError(
            f"{name}: expected {' or '.join(map(str, dtypes))} for format '{format_name}', "
            f"got {arguments.describe(tensor)}"
        )
    return tensor.detach() if format_name == "plain" else tensor.view(torch.uint8)


def _rows_as_pages(name: str, values: Tensor, page_size: int, width: int, format_name: str) -> Tensor:
    middle = [size for size in values.shape[1:-1] if size != 1]
    if values.dim() >= 2 and values.shape[-1] == width and values.stride(-1) == 1:
        if middle == [page_size]:
            return values.view(values.shape[0], page_size, width)
        if not middle and values.shape[0] % page_size == 0:
            return values.view(values.shape[0] // page_size, page_size, width)
    raise InputError(
        f"{name}: expected [pages, {page_size}, {width}] or [pages * {page_size}, {width}] with contiguous rows "
        f"for format '{format_name}', got shape {list(values.shape)} with strides {list(values.stride())}"
    )


def _check_distinct(name: str, pages: Tensor | None) -> None:
    """Refuses a view, such as an expanded one, in which storing one slot would overwrite another."""
    if pages is not None and overlaps.with_itself(pages):
        raise InputError(f"{name}: expected slots that do not overlap, got strides {list(pages.stride())}")


def _with_aligned_scales(name: str, pages: Tensor) -> Tensor:
    if _alignment(pages) < 4:
        raise InputError(
            f"{name}: expected an address and strides divisible by 4, as its fp32 scales need, "
            f"got offset {pages.storage_offset()} and strides {list(pages.stride())}"
        )
    return pages


def _alignment(pages: Tensor | None) -> int:
    if pages is None:
        return 16
    return math.gcd(16, pages.data_ptr(), *(stride * pages.element_size() for stride in pages.stride()[:-1]))


def _is_far(pages: Tensor | None) -> bool:
    if pages is None:
        return False
    last = sum((size - 1) * stride for size, stride in zip(pages.shape, pages.stride(), strict=True))
    return (last + 1) * pages.element_size() >= 1 << 31


def _flavour(fp8: torch.dtype | None, latent: Tensor | None, index: Tensor | None, device: torch.device) -> torch.dtype:
    if fp8 is not None:
        arguments.one_of("fp8", fp8, FP8_FLAVOURS)
    for name, tensor in (("latent", latent), ("index", index)):
        if tensor is not None and tensor.dtype in FP8_FLAVOURS:
            if fp8 not in (None, tensor.dtype):
                raise InputError(f"{name}: expected the cache's fp8 flavour {fp8}, got {tensor.dtype}")
            fp8 = tensor.dtype
    return fp8 or target.of(device).fp8
