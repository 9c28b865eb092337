"""aiter's scores and SGLang's Triton attention, called as SGLang 1.0.1 calls them on an MI355X.

Their own wrappers choose the kernels, tiles and grids. Only the facts that they would ask of ROCm are stood in for.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from portable_nsa.bench.workloads import PAGE_SIZE
from portable_nsa.devices.target import Target
from portable_nsa.reference import formats

from .step import Step

_DSA = "sglang.kernels.ops.attention.dsa"
_LANE_REGISTERS = 512


@contextlib.contextmanager
def imported(card: Target, aiter: Path, sglang: Path) -> Iterator[None]:
    """Inside, both import without ROCm. Each path is the folder that holds the package."""
    hip = SimpleNamespace(hip=SimpleNamespace(gcn_arch=card.arch))
    stand_ins = {
        "aiter.jit.utils.chip_info": _module(get_gfx=lambda: card.arch, get_cu_num=lambda: card.units),
        "aiter.ops.triton.gluon.pa_decode_gluon": _module(get_cdna_version=lambda: 4),
        _DSA: _module(__path__=[str(sglang.joinpath(*_DSA.split(".")))]),
        "sglang.kernels.arch": _module(current_arch=lambda: hip),
        "sglang.kernels.jit.utils": _module(cache_once=lambda function: function, load_jit=None),
        "sglang.kernels.ops.attention.metadata": _module(q8kv8_topk_length_from_indices=None),
        "sglang.kernels.ops.quantization.dsa_quant_k_cache": _module(fp8_ds_mla_row_width=None),
        "sglang.kernels.ops.quantization.fp8_kernel": _module(is_fp8_fnuz=lambda: False),
        "sglang.srt.utils": _module(
            get_device_core_count=lambda _: card.units, is_gfx95_supported=lambda: True, print_info_once=lambda _: None
        ),
    }
    with (
        mock.patch.dict(sys.modules, stand_ins),
        mock.patch.dict(os.environ, AITER_TRITON_ONLY="1"),
        mock.patch.multiple(sys, path=[str(aiter), *sys.path], dont_write_bytecode=True),
    ):
        importlib.import_module("aiter").dtypes = SimpleNamespace(fp8=card.fp8)
        yield


def _module(**members: Any) -> ModuleType:
    module = ModuleType("stand-in")
    vars(module).update(members)
    return module


def scores(card: Target, step: Step, index_q: Tensor, weights: Tensor) -> Tensor:
    """fp32 [tokens, positions]. Quantising the queries and gathering a prefill's keys are done here, for nothing."""
    codes, scales = formats.quantise_index(step.cache, index_q)
    queries, weights, width = codes.view(card.fp8), weights * scales, step.table.shape[1] * PAGE_SIZE
    if step.workload.prefill:
        ragged = importlib.import_module("aiter.ops.triton.attention.fp8_mqa_logits").fp8_mqa_logits
        (pages,), dim = step.cache.index[step.table], step.config.index_dim
        tiles = pages[:, : PAGE_SIZE * dim].unflatten(1, (-1, dim // 16, 16, 16))
        keys = tiles.transpose(2, 3).reshape(width, dim).view(card.fp8)
        key_scales = pages[:, PAGE_SIZE * dim :].flatten().view(torch.float32)
        starts = torch.zeros_like(step.lengths)
        return ragged(queries, keys, key_scales, weights, starts, step.lengths, clean_logits=False)
    paged = importlib.import_module("aiter.ops.triton.attention.pa_mqa_logits").deepgemm_fp8_paged_mqa_logits
    out, keys = torch.empty(len(queries), width), step.cache.index.unflatten(1, (PAGE_SIZE, 1, -1))
    options = {"Preshuffle": True, "KVBlockSize": PAGE_SIZE, "TotalCuCount": card.units}
    paged(queries.unsqueeze(1), keys, weights, out, step.lengths, step.table[step.rows], width, **options)
    return out


def attentions(card: Target, step: Step, q: Tensor, picks: Tensor) -> Iterator[Callable[[], Tensor]]:
    """One way to run it, or where it would autotune, one for each candidate. Beside fp8 rows its queries are fp8."""
    extend, decode = (importlib.import_module(f"{_DSA}.triton_sparse_mla{name}") for name in ("", "_decode"))
    rows, dim = step.cache.latent.flatten(0, 1).unsqueeze(1), step.config.latent_dim
    rows = rows if rows.dtype == torch.bfloat16 else rows.view(card.fp8)
    q = q.to(rows.dtype)
    arguments = q[..., :dim], q[..., dim:], rows, step.slots(picks).unsqueeze(1), step.config.scale, dim
    tuner, candidates = extend._sparse_mla_fwd_split_dim_kernel, []

    def run(config: Any = None) -> Tensor:
        def launch(*given: Any, **named: Any) -> None:
            if config:
                tuner.fn.run(*given, **named, **config.all_kwargs())
            else:
                candidates.extend(tuner.early_config_prune(tuner.configs, dict(zip(tuner.arg_names, given)), **named))  # noqa: B905

        with (
            mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 0),
            mock.patch.object(tuner, "run", launch),
        ):
            if step.workload.new == 1:
                return decode.triton_sparse_mla_decode_splitk(*arguments, workspace=[])[0]
            return extend.triton_sparse_mla_fwd(*arguments, max_topk_length=picks.shape[1])[0]

    yield run
    for config in candidates:
        # With fewer waves, the accumulators alone would take all of a lane's registers.
        fits = step.config.heads * dim < _LANE_REGISTERS * 64 * config.num_warps
        # Over bf16 rows, a second stage can abort the LLVM of Triton 3.7, and 64 keys keep it busy for minutes.
        if fits and (rows.dtype != torch.bfloat16 or (config.num_stages == 1 and config.kwargs["BLOCK_N"] < 64)):
            yield lambda config=config: run(config)
