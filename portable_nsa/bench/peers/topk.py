"""The peers' top-k: SGLang's and FlashInfer's. Each also turns positions into rows."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from ..workloads import PAGE_SIZE
from .libraries import Candidates, Modules, Stage
from .operands import Operands


def candidates(operands: Operands, modules: Modules) -> Candidates:
    pooled, blocks = operands.data.config.pool > 1, operands.data.workload.blocks
    if "sglang" in modules and pooled:
        yield "sglang pooled", functools.partial(_sglang_pooled, operands, modules["sglang"])
    elif "sglang" in modules:
        prepare = {None: _sglang, "blocks_out": _sglang_ranking_blocks, "within": _sglang_within_blocks}[blocks]
        # Both are exact. By default ties fall as they may, which is not the same in each run.
        for name, repeatable in (("sglang", True), ("sglang any ties", False)):
            yield name, functools.partial(prepare, operands, modules["sglang"], repeatable)
    if "flashinfer" in modules and not pooled and not blocks:
        yield "flashinfer", functools.partial(_flashinfer, operands, modules["flashinfer"])


def _sglang(operands: Operands, library: ModuleType, repeatable: bool) -> Stage:
    lengths, schedule = operands.lengths, library.plan_topk_v2(operands.lengths)
    return lambda copy, scores: library.topk_transform_paged_v2(
        scores, lengths, operands.tables[copy], operands.picks[copy], PAGE_SIZE, schedule, deterministic=repeatable
    )


def _sglang_pooled(operands: Operands, library: ModuleType) -> Stage:
    data, lengths = operands.data, operands.lengths
    select = functools.partial(
        library.topk_transform_kpool_v2, token_seq_lens=data.visible, page_size=data.rows.page_size
    )
    schedule, pool, width = library.plan_topk_v2(lengths), data.config.pool, data.config.max_picks
    return lambda copy, scores: select(
        scores, lengths, operands.picks[copy][:, :width], pool, schedule, page_table=operands.tables[copy]
    )


def _sglang_ranking_blocks(operands: Operands, library: ModuleType, repeatable: bool) -> Stage:
    best_of_blocks = importlib.import_module(f"{library.__package__}.candidate_blocks").amax_block_keys
    select, counts = _sglang(operands, library, repeatable), -(-operands.lengths // operands.data.config.block_size)
    schedule = library.plan_topk_v2(counts)

    def run(copy: int, scores: Tensor) -> None:
        select(copy, scores)
        best = best_of_blocks(scores, operands.lengths)
        library.topk_transform_paged_v2(
            best, counts, None, operands.blocks[copy], 1, schedule, deterministic=repeatable
        )

    return run


def _sglang_within_blocks(operands: Operands, library: ModuleType, repeatable: bool) -> Stage:
    """DeepGEMM has no scores within blocks on Hopper, so torch hides the others."""
    select, hidden = _sglang(operands, library, repeatable), operands.data.hidden(slice(None))
    return lambda copy, scores: select(copy, scores.masked_fill_(hidden, -torch.inf))


def _flashinfer(operands: Operands, library: ModuleType) -> Stage:
    select = functools.partial(library.top_k_page_table_transform, page_size=PAGE_SIZE, dsa_graph_safe=True)
    lengths, k = operands.lengths, operands.data.config.topk
    return lambda copy, scores: select(scores, operands.tables[copy], lengths, k, out=operands.picks[copy])
