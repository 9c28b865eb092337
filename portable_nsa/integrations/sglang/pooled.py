"""SGLang's `IndexerKPool`, which keeps one index key for a group of tokens, as GLM-5.3-Flash does."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from .backend import Backend

CLASSES: tuple[Any, ...] = ()
if importlib.util.find_spec("sglang.srt.layers.attention.dsa.dsa_indexer_kpool"):  # 0.5.17 has none
    from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool

    CLASSES = (IndexerKPool,)


def add_defaults() -> None:
    """For the options of SGLang's `Indexer` that this class lacks, so that the same methods serve both."""
    for each in CLASSES:
        each.use_dsa_indexer_fusion = each.use_gfx950_fused_indexer = each.use_aiter_fused_fp8_writer = False
        each.logits_with_pp_recv = False


def keys(indexer: Any, x: Tensor, backend: Backend) -> Tensor:
    """For each token that finishes a group, that group's key."""
    values, gates = indexer.k_norm(indexer.wk(x)[0]), torch.nn.functional.linear(x, indexer.index_kpool_compress_gate)
    return backend.pool(indexer.layer_id, values, gates, indexer.index_kpool_compress_ape)
