"""The peers' scores: DeepGEMM, and vLLM's build of it."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from ...reference import formats
from ..workloads import PAGE_SIZE
from .libraries import Candidates, Modules, Stage
from .operands import Operands

# The numbers of a request's tokens that a build scores in one read of the keys.
GROUPS = {"deepgemm": (1, 2), "vllm": (1, 2, 4)}


def candidates(operands: Operands, modules: Modules) -> Candidates:
    workload = operands.data.workload
    for name in (name for name in GROUPS if name in modules):
        if workload.prefill:
            yield name, functools.partial(_ragged, operands, modules[name])
            continue
        for group in (group for group in GROUPS[name] if workload.new % group == 0):
            yield f"{name} x{group}", functools.partial(_paged, operands, modules[name], group)


def _paged(operands: Operands, library: ModuleType, group: int) -> Stage:
    (queries, weights), index = _quantised(operands), operands.data.cache.index
    assert index is not None
    queries, lengths = queries.unflatten(0, (-1, group)), operands.lengths.view(-1, group)
    keys, tables = index.view(len(index), PAGE_SIZE, 1, -1), [t[::group].contiguous() for t in operands.tables]
    # On Hopper two multiprocessors share the keys of four tokens, and one entry of the schedule.
    units = library.get_num_sms() // (2 if group == 4 and operands.on_hopper else 1)
    schedule = library.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, units)
    width = tables[0].shape[1] * PAGE_SIZE
    return lambda copy: library.fp8_paged_mqa_logits(
        queries, keys, weights, lengths, tables[copy], schedule, width, False
    )


def _ragged(operands: Operands, library: ModuleType) -> Stage:
    data, (queries, weights) = operands.data, _quantised(operands)
    codes, scales = (field[data.page_tables[0][0].long()].flatten(0, 2) for field in data.keys._index_fields())
    keys = codes.view(torch.float8_e4m3fn), scales.view(torch.float32).flatten()
    starts = torch.zeros_like(operands.lengths)
    return lambda copy: library.fp8_mqa_logits(queries, keys, weights, starts, operands.lengths, False)


def _quantised(operands: Operands) -> tuple[Tensor, Tensor]:
    codes, scales = formats.quantise_index(operands.data.cache, operands.data.index_q)
    return codes.view(torch.float8_e4m3fn), operands.data.weights * scales
