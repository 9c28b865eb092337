"""One layer's paged latent rows and index keys."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .config import Config
from .contract.formats import FP8_FLAVOURS, INDEX_FORMATS, LATENT_FORMATS, IndexFormat, LatentFormat, Layout
from .devices import target
from .errors import CapacityError, InputError
from .inputs import arguments, commits, handles, overlaps

MAX_PAGE_SIZE = 256
MAX_SLOTS = 2**31 - 1


class Placement(NamedTuple):
    """How a cache's tensors lie in memory, as far as a kernel's support can depend on it."""

    latent_alignment: int  # bytes, up to 16, that divide the address of every latent row
    index_alignment: int  # the same for every index page, and every plain index row
    latent_contiguous: bool
    far: tuple[str, ...]  # of "latent" and "index", those that reach past a signed 32-bit offset


class Cache(arguments.Fixed, handles.Owner):
    """One layer's latent rows and index keys, made by `allocate` or `wrap`. A slot is `page * page_size + offset`.

    Kernels use the views `latent_pages` and `index_pages`: [pages, page_size, width] of plain values or of bytes, or
    for fp8 index keys [pages, bytes]. Where the config groups tokens, slots still count tokens, and a page holds
    `page_size / stride` rows and `page_size / (stride * pool)` keys.
    """

    _copy: ClassVar[Callable[..., None]]  # set by runtime/copies.py, since copying needs the layers above this one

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
        power_of_two_scales: bool = False,
    ) -> None:
        arguments.one_of("power_of_two_scales", power_of_two_scales, (True, False))
        self.power_of_two_scales = power_of_two_scales
        page_size = _check_formats(config, page_size, latent_format, index_format, hadamard)
        self.config, self.page_size, self.latent, self.index = config, page_size, latent, index
        rows, keys = LATENT_FORMATS[latent_format], INDEX_FORMATS[index_format]
        self.latent_pages = None if latent is None else _latent_pages(config, latent, page_size // config.stride, rows)
        self.index_pages = None if index is None else _index_pages(config, index, page_size // config.ratio, keys)
        views = [view for view in (self.latent_pages, self.index_pages) if view is not None]
        if not views:
            raise InputError("latent, index: expected at least one tensor, got None for both")
        for name, view in (("latent", self.latent_pages), ("index", self.index_pages)):
            if view is not None and overlaps.with_itself(view):  # as an expanded one does
                raise InputError(f"{name}: expected slots that do not overlap, got strides {list(view.stride())}")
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
        self.layout = Layout(
            page_size,
            None if latent is None else latent_format,
            None if index is None else index_format,
            plain[0] if plain else dtype,
            _flavour(fp8, latent, index, self.device),
            hadamard and keys.fp8,
        )
        self.placement = Placement(
            _alignment(self.latent_pages),
            _alignment(self.index_pages),
            self.latent_pages is None or self.latent_pages.is_contiguous(),
            tuple(
                name for name, pages in (("latent", self.latent_pages), ("index", self.index_pages)) if _is_far(pages)
            ),
        )
        storages = views[0].untyped_storage(), views[-1].untyped_storage()
        self._spans = [each.data_ptr() + offset for each in storages for offset in (0, each.nbytes())]
        self._signature = arguments.interned(
            config,
            self.device,
            self.layout,
            self.placement,
            power_of_two_scales,
            self.num_slots,
            *map(Tensor.stride, views),
        )
        self._fills_storage = _fills_storage(latent), _fills_storage(index)
        self._views = self._views_by_field() if config.ratio > 1 else {}
        self._take_handle()

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, since pickle would part the kernels' views from `latent` and `index`."""
        named = {name: "plain" for name in ("latent_format", "index_format") if getattr(self.layout, name) is None}
        own = {name: getattr(self, name) for name in ("config", "latent", "index", "power_of_two_scales")}
        return own | self.layout._asdict() | named

    def __setstate__(self, state: dict[str, Any]) -> None:
        Cache.__init__(self, **state)

    def __repr__(self) -> str:
        return f"Cache(num_slots={self.num_slots}, layout={self.layout}, device='{self.device}')"

    @classmethod
    def allocate(
        cls,
        config: Config,
        pages: int,
        *,
        page_size: int = 64,
        latent_format: str = "fp8",
        index_format: str | None = "fp8",
        dtype: torch.dtype = torch.bfloat16,
        hadamard: bool = True,
        fp8: torch.dtype | None = None,
        device: torch.device | str | None = None,
        power_of_two_scales: bool = True,
    ) -> "Cache":
        """A zeroed cache for inputs of `dtype`. `fp8` defaults to the flavour of the device's architecture.

        Turn `power_of_two_scales` off if rows with another library's scales will be written into its tensors.
        An `index_format` of None leaves out the index, for a layer that reuses a selection.
        """
        indexed, index_format = index_format is not None, "plain" if index_format is None else index_format
        page_size = _check_formats(config, page_size, latent_format, index_format, hadamard)
        pages = arguments.integer("pages", pages, 1, MAX_SLOTS // page_size)
        arguments.one_of("dtype", dtype, arguments.FLOAT_DTYPES)
        device = arguments.resolve_device(device)
        fp8 = _flavour(fp8, None, None, device)
        rows, keys = LATENT_FORMATS[latent_format], INDEX_FORMATS[index_format]
        latent = torch.zeros(
            pages, page_size // config.stride, rows.width(config), dtype=rows.dtype(dtype, fp8), device=device
        )
        count = page_size // config.ratio
        page = (count * keys.width(config),) if keys.fp8 else (count, keys.width(config))
        index = (
            torch.zeros(pages, *page, dtype=torch.uint8 if keys.fp8 else dtype, device=device)
            if indexed and config.topk
            else None
        )
        stored: dict[str, Any] = {"latent_format": latent_format, "index_format": index_format, "hadamard": hadamard}
        stored["power_of_two_scales"] = power_of_two_scales
        return cls(config, latent, index, page_size=page_size, fp8=fp8, dtype=dtype, **stored)

    @classmethod
    def page_bytes(cls, config: Config, **layout: Any) -> int:
        """The memory that each page takes in `allocate(config, pages, **layout)`, for sizing a pool."""
        layout["device"] = "cpu"
        page = cls.allocate(config, 1, **layout)
        return sum(tensor.nbytes for tensor in (page.latent, page.index) if tensor is not None)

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
        power_of_two_scales: bool = False,
    ) -> "Cache":
        """An engine's own tensors, never copied. `fp8` defaults to their dtype if that is fp8, else to the device's.

        `power_of_two_scales` promises such scales in all latent rows, as `store` writes them. Some kernels need it.
        """
        stored: dict[str, Any] = {"latent_format": latent_format, "index_format": index_format, "hadamard": hadamard}
        stored["power_of_two_scales"] = power_of_two_scales
        return cls(config, latent, index, page_size=page_size, fp8=fp8, dtype=None, **stored)

    def move(self, src_slots: arguments.Integers, dst_slots: arguments.Integers) -> None:
        """Copies both kinds of row, reading all before it writes. A pair with a negative slot is skipped.

        A slot past the cache raises if it is on the host, and is skipped if it is on the device.
        Where several rows go to one slot, the last wins.
        """
        src = arguments.integers("src_slots", src_slots)
        dst = arguments.integers("dst_slots", dst_slots, length=len(src))
        self._check_unmoved()
        if self._views:
            for view, _, *slots in self._by_group(self, src, dst):
                view.move(*slots)
            return
        if not len(src):
            return
        src, dst = self._device_slots("src_slots", src), self._device_slots("dst_slots", dst)
        src, dst = _settle_moves(src, dst, self.num_slots)
        for field in self._fields():
            place = field.shape[2]
            read, write = ((s // self.page_size, s % self.page_size // place, s % place) for s in (src, dst))
            with torch.inference_mode():  # the tensors may have been made in it
                field[write] = field[read]

    def copy_from(self, source: "Cache", src_slots: arguments.Integers, dst_slots: arguments.Integers) -> None:
        """Copies rows and keys from a cache on any device, converting page size, format, flavour and rotation.

        Slots are treated as by `move`, but `dst_slots` must be distinct. Equal layouts keep their bytes, and on one
        GPU that is one launch, with no wait.
        """
        arguments.instance("source", source, Cache)
        for rule in ("stride", "pool"):
            if (got := getattr(source.config, rule)) != getattr(self.config, rule):
                raise InputError(f"source: expected this cache's {rule} of {getattr(self.config, rule)}, got {got}")
        if not self._views:
            return Cache._copy(self, source, src_slots, dst_slots)
        Cache._copy(self, source, [], [])  # for its checks, before any part is written
        src = arguments.integers("src_slots", src_slots)
        for part in self._by_group(source, src, arguments.integers("dst_slots", dst_slots, length=len(src))):
            Cache._copy(*part)

    def _by_group(self, source: "Cache", src: Tensor, dst: Tensor) -> "list[tuple[Cache, Cache, Tensor, Tensor]]":
        """Tokens' slots as those of each view. A group's row or key goes with its last token."""
        ratio = self.config.ratio
        for name, slots, holder in (("src_slots", src, source), ("dst_slots", dst, self)):
            if len(slots):
                holder._check_slots(name, slots)
        if src.is_cpu and dst.is_cpu and ((src >= 0) & (dst >= 0) & ((src - dst) % ratio != 0)).any():
            raise InputError(f"dst_slots: expected each to have its source's place in a group of {ratio} tokens")
        parts = []
        for view, field in {view: field for field, view in self._views.items()}.items():
            size = self.page_size // view.page_size
            read, written = (torch.where(slots % size == size - 1, slots // size, -1) for slots in (src, dst))
            parts.append((view, source._view(field), read, written))
        return parts

    def _view(self, field: str) -> "Cache":
        """The cache as the kernels that use its "latent" or its "index" see it: with a slot for each row, or key."""
        return self._views.get(field, self)

    def _views_by_field(self) -> "dict[str, Cache]":
        config, pages, views = self.config, self.num_slots // self.page_size, dict[str, Cache]()
        tensors = {"latent": self.latent_pages, "index": self.index_pages}
        parts = [("latent", "index")] if config.pool == 1 else [("latent",), ("index",)]
        for part, ratio in zip(parts, (config.stride, config.ratio), strict=False):
            if own := {name: tensor[:pages] for name, tensor in tensors.items() if name in part and tensor is not None}:
                state: dict[str, Any] = self.__getstate__() | dict.fromkeys(tensors) | own
                state.update(config=config._basic(), page_size=self.page_size // ratio)
                views |= dict.fromkeys(own, Cache(**state))
        return views

    def _check_unmoved(self) -> None:
        """`set_`, or assigning `.data`, would part a tensor from the view that the kernels use."""
        for name, tensor, view in (("latent", self.latent, self.latent_pages), ("index", self.index, self.index_pages)):
            if tensor is not None and view is not None and not 0 != tensor.data_ptr() == view.data_ptr():
                raise InputError(f"cache: its {name} tensor has been freed or given other memory. Wrap it again")

    def _check_slots(self, name: str, slots: Tensor) -> None:
        if slots.is_cpu and (last := int(slots.max())) >= self.num_slots:
            raise CapacityError(f"{name}: slot {last} needs a cache of {last + 1} slots, got {self.num_slots}")

    def _device_slots(self, name: str, slots: Tensor) -> Tensor:
        self._check_slots(name, slots)
        return arguments.on_device(name, slots, self.device).long()

    def _fields(self) -> list[Tensor]:
        """Every stored field, as a view indexed `[page, offset // n, offset % n]`, n being its third size."""
        return ([] if self.latent_pages is None else [self.latent_pages.unsqueeze(1)]) + self._index_fields()

    def _index_fields(self) -> list[Tensor]:
        """Plain keys, or the bytes of fp8 keys and of their scales, indexed as in `_fields`."""
        if self.index_pages is None or self.layout.index_format is None:
            return []
        return INDEX_FORMATS[self.layout.index_format].fields(self.config, self.index_pages, self.page_size)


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
    LATENT_FORMATS[latent_format].check(config)
    if page_size % config.ratio:
        raise InputError(f"page_size: expected a multiple of {config.ratio}, the tokens in a group, got {page_size}")
    INDEX_FORMATS[index_format].check(config, page_size // config.ratio, hadamard)
    return page_size


def _latent_pages(config: Config, latent: Tensor, page_size: int, rows: LatentFormat) -> Tensor:
    pages = _rows_as_pages("latent", _values("latent", latent, rows), page_size, rows.width(config), rows.name)
    return _with_aligned_scales("latent", pages) if rows.scale_tile else pages


def _index_pages(config: Config, index: Tensor, page_size: int, keys: IndexFormat) -> Tensor:
    values, page_bytes = _values("index", index, keys), page_size * keys.width(config)
    if not keys.fp8:
        return _rows_as_pages("index", values, page_size, keys.width(config), keys.name)
    if values.dim() < 2 or math.prod(values.shape[1:]) != page_bytes or not values[:1].is_contiguous():
        raise InputError(
            f"index: expected [pages, {page_bytes}] with contiguous pages for format '{keys.name}' and "
            f"page_size {page_size}, got {arguments.describe(index)} with strides {list(index.stride())}"
        )
    return _with_aligned_scales("index", values.view(values.shape[0], page_bytes))


def _values(name: str, tensor: Tensor, stored: LatentFormat | IndexFormat) -> Tensor:
    """Plain values as they are, and fp8 as bytes."""
    dtypes = (torch.uint8, *FP8_FLAVOURS) if stored.fp8 else arguments.FLOAT_DTYPES
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        raise InputError(
            f"{name}: expected {' or '.join(map(str, dtypes))} for format '{stored.name}', "
            f"got {arguments.describe(tensor)}"
        )
    return tensor.view(torch.uint8) if stored.fp8 else tensor.detach()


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


def _fills_storage(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.nbytes == tensor.untyped_storage().nbytes()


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
