"""The peers' sparse attention: FlashMLA's, FlashInfer's and FlashAttention-3's."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...cache import Cache
from ...contract.formats import SCALE_TILE
from ...reference import formats
from ..workloads import PAGE_SIZE
from .libraries import Candidates, Modules, Stage
from .operands import Operands

_FLASHMLA_HEADS = 64
_NARROW_HEADS, _NARROW_QUERIES = 8, 64  # all that FlashInfer's kernel for fp8 rows takes
# FlashMLA's pages for DeepSeek-V4: all rows, each of fp8 codes and then bf16 values, and then each row's exponents.
_V4_CODES, _V4_ROW, _V4_EXPONENTS = 448, 576, 8
_CHUNK_PAGES = 1 << 13


def candidates(operands: Operands, modules: Modules) -> Candidates:
    config, workload, fp8 = operands.data.config, operands.data.workload, operands.reads_fp8
    full = (min(workload.contexts) - workload.new + 1) // config.ratio >= config.topk
    decodes_v32 = not workload.prefill and config.rope_dim and not config._extensions()
    offers: list[tuple[str, Stage, object]] = [
        ("flashmla fp8", _flashmla_fp8, fp8 and not config.window),
        ("flashmla v4", _flashmla_two_caches, fp8 and config.window),
        ("flashmla bf16", _flashmla_bf16, not fp8),
        ("flashmla bf16 counted", functools.partial(_flashmla_bf16, counted=True), not (fp8 or full or config.window)),
        ("flashinfer fp8", _flashinfer_fp8, decodes_v32 and fp8 and _fits_flashinfer_fp8(operands, modules)),
        ("flashinfer bf16", _flashinfer_bf16, decodes_v32 and not fp8),
        ("fa3 bf16", _fa3, decodes_v32 and not fp8 and operands.on_hopper),
    ]
    for name, prepare, suits in offers:
        if suits and (library := modules.get(name.split()[0])):
            yield name, functools.partial(prepare, operands, library)


def _flashmla_fp8(operands: Operands, library: ModuleType) -> Stage:
    latent = operands.data.cache.latent
    assert latent is not None
    named = {} if operands.data.config.rope_dim else {"kv_format": "V32_NO_ROPE"}  # another format has this size too
    decode = _flashmla_decode(operands, library, latent.view(-1, PAGE_SIZE, 1, latent.shape[2]), **named)
    return lambda copy: decode(indices=operands.picks[copy].unsqueeze(1))[0].squeeze(1)


def _flashmla_two_caches(operands: Operands, library: ModuleType) -> Stage:
    """One launch takes the window as its cache, and the picked rows as an extra one."""
    data, window = operands.data, operands.data.window
    assert window is not None
    latest = [data.slots_of(copy, data.window_positions, window.page_size).unsqueeze(1) for copy in range(data.copies)]
    decode = _flashmla_decode(operands, library, _v4_pages(window), extra_k_cache=_v4_pages(data.rows))
    picks = [each.unsqueeze(1) for each in operands.picks]
    return lambda copy: decode(indices=latest[copy], extra_indices_in_kvcache=picks[copy])[0].squeeze(1)


def _flashmla_decode(operands: Operands, library: ModuleType, pages: Tensor, **options: Any) -> Stage:
    config = operands.data.config
    decode = _legacy(library.flash_mla_with_kvcache, softmax_scale=config.scale, is_fp8_kvcache=True, **options)
    q, schedule = _padded_q(operands)[:, None], library.get_mla_metadata()[0]
    return functools.partial(decode, q, pages, None, None, config.latent_dim, schedule)


def _flashmla_bf16(operands: Operands, library: ModuleType, counted: bool = False) -> Stage:
    data, counts = operands.data, {"topk_length": operands.counts()} if counted else {}
    prefill = _legacy(library.flash_mla_sparse_fwd, sm_scale=data.config.scale, **counts)
    q, rows, picks = _padded_q(operands), _bf16_rows(operands, data.rows), operands.picks
    if data.window is not None:  # its rows follow the others
        size, latest = data.window.page_size, [data.window_positions] * data.copies
        if not operands.gathered:
            latest = [data.slots_of(copy, positions, size) for copy, positions in enumerate(latest)]
        latest = [torch.where(each < 0, -1, each + len(rows)) for each in latest]
        picks = [torch.cat(parts, 1) for parts in zip(picks, latest, strict=True)]
        rows = torch.cat([rows, _bf16_rows(operands, data.window)])
    return lambda copy: prefill(q, rows, picks[copy].unsqueeze(1))[0]


def _fits_flashinfer_fp8(operands: Operands, modules: Modules) -> bool:
    q, mla = operands.data.q, getattr(modules.get("flashinfer"), "mla", None)
    queries, rest = len(q) * (q.shape[1] // _NARROW_HEADS), q.shape[1] % _NARROW_HEADS
    return operands.on_hopper and not rest and queries <= _NARROW_QUERIES and hasattr(mla, "sparse_mla_decode_sm90")


def _flashinfer_fp8(operands: Operands, library: ModuleType) -> Stage:
    """More than 8 heads are several queries with the same picks."""
    data, folds = operands.data, operands.data.config.heads // _NARROW_HEADS
    q, counts = data.q.view(-1, 1, _NARROW_HEADS, data.q.shape[2]), operands.counts().repeat_interleave(folds)
    picks = [(each if folds == 1 else each.repeat_interleave(folds, 0)).unsqueeze(1) for each in operands.picks]
    size = library.mla.get_sparse_mla_sm90_workspace_size_bytes(len(q), 1)
    workspace = torch.zeros(size, dtype=torch.uint8, device=data.device)
    # Its "auto" may fall back to plain torch.
    decode = functools.partial(library.mla.sparse_mla_decode_sm90, sm_scale=data.config.scale, backend="specialized")
    return lambda copy: decode(q, data.cache.latent, picks[copy], counts, workspace).view(*data.q.shape[:2], -1)


def _flashinfer_bf16(operands: Operands, library: ModuleType) -> Stage:
    """Its paged kernel with pages of one row, and each token a request."""
    data, config, counts = operands.data, operands.data.config, operands.counts().cpu()
    widths, starts = (config.latent_dim, config.rope_dim), torch.arange(len(data.q) + 1, dtype=torch.int32)
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=data.device)
    parts, wrappers = (*data.q.split(widths, -1), *_bf16_rows(operands, data.rows).split(widths, -1)), []
    offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    for picks in operands.picks:
        wrappers.append(library.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3"))
        wrappers[-1].plan(
            *(starts, offsets, picks[picks >= 0], counts),
            *(config.heads, *widths, 1, False, config.scale, data.q.dtype, data.q.dtype),
        )
    return lambda copy: wrappers[copy].run(*parts)


def _fa3(operands: Operands, library: ModuleType) -> Stage:
    """Likewise. The rotary values are its keys, and the latent ones are both its values and `qv`'s keys."""
    data, widths = operands.data, (operands.data.config.latent_dim, operands.data.config.rope_dim)
    (q_nope, q_rope), (nope, rope) = (
        data.q.split(widths, -1),
        _bf16_rows(operands, data.rows)[:, None].split(widths, -1),
    )
    starts = torch.arange(len(data.q) + 1, dtype=torch.int32, device=data.device)
    options = {"qv": q_nope, "cache_seqlens": operands.counts(), "cu_seqlens_q": starts, "max_seqlen_q": 1}
    decode = functools.partial(library.flash_attn_with_kvcache, softmax_scale=data.config.scale, causal=True, **options)
    return lambda copy: decode(q_rope, rope, nope, page_table=operands.picks[copy])


def _padded_q(operands: Operands) -> Tensor:
    return torch.nn.functional.pad(operands.data.q, (0, 0, 0, -operands.data.config.heads % _FLASHMLA_HEADS))


def _bf16_rows(operands: Operands, cache: Cache) -> Tensor:
    """[rows, 1, width]: the whole cache, or a prefill's own pages in order."""
    assert cache.latent is not None
    if not operands.gathered:
        return cache.latent.flatten(0, 1).unsqueeze(1)
    data = operands.data
    positions = torch.arange(data.page_tables[0].shape[1] * cache.page_size, device=data.device)
    return formats.read_latent(cache, data.slots_of(0, positions, cache.page_size)).bfloat16().unsqueeze(1)


def _v4_pages(cache: Cache) -> Tensor:
    """The same values in the only format for which FlashMLA takes two caches on Hopper."""
    assert cache.latent is not None
    source, dim, size = cache.latent.view(-1, PAGE_SIZE, cache.latent.shape[2]), cache.config.latent_dim, PAGE_SIZE
    width = _V4_ROW + _V4_EXPONENTS
    pages = source.new_zeros(len(source), -(-size * width // _V4_ROW) * _V4_ROW)
    for old, new in zip(source.split(_CHUNK_PAGES), pages.split(_CHUNK_PAGES), strict=True):
        rows = new[:, : size * _V4_ROW].view(-1, size, _V4_ROW)
        scales = old[..., dim:].contiguous().view(torch.float32)
        rows[..., :_V4_CODES] = old[..., :_V4_CODES]
        widened = old[..., _V4_CODES:dim].view(torch.float8_e4m3fn).float() * scales[..., -1:]
        rows[..., _V4_CODES:] = widened.bfloat16().view(torch.uint8)
        exponents = (scales.view(torch.int32) >> 23).repeat_interleave(SCALE_TILE * _V4_EXPONENTS // dim, -1)
        new[:, size * _V4_ROW : size * width] = exponents.flatten(1)
    return pages[:, : size * width].view(-1, size, 1, width)


def _legacy(function: Stage, **options: Any) -> Stage:
    """SGLang's build of FlashMLA keeps the Hopper kernels, and these formats, behind a flag."""
    if "use_legacy" in inspect.signature(function).parameters:
        options["use_legacy"] = True
    return functools.partial(function, **options)
