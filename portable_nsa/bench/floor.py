"""The least time that the hardware allows, and the allowance that the peers pay for quantising queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from .data import WorkloadData
from .timing import time_us
from .workloads import PAGE_SIZE


class Ceilings(NamedTuple):
    """Per microsecond. Only `read` is known for a card that has no record."""

    read: float  # bytes from memory
    gather: float | None = None  # bytes of scattered cache rows from L2
    bf16: float | None = None  # operations
    fp8: float | None = None


# Measured with this benchmark's timer: a sum, a bare gather of workload 7's rows, and 8192^3 matrix products.
_RECORDED = {"NVIDIA H100 80GB HBM3": Ceilings(read=3.1e6, gather=7.74e6, bf16=800e6, fp8=1520e6)}
_QUANTISE_LAUNCH_US = 2.0


def ceilings(device: torch.device) -> Ceilings | None:
    if device.type != "cuda":
        return None
    if (name := torch.cuda.get_device_name(device)) in _RECORDED:
        return _RECORDED[name]
    values = torch.zeros(1 << 29, device=device)
    return Ceilings(read=values.nbytes / time_us([values.sum]))


def distinct_rows(data: WorkloadData, picks: Tensor) -> int:
    """The cache rows that one call reads, a row that several tokens pick counted once."""
    contexts = data.workload.contexts
    read = torch.zeros(len(contexts), max(contexts) + 1, dtype=torch.bool, device=picks.device)
    return int(read.scatter_(1, picks.view(len(contexts), -1).long() + 1, True)[:, 1:].sum())


def floor_us(data: WorkloadData, distinct: int, limits: Ceilings) -> float | None:
    """For scores and for attention, the larger of bytes over bandwidth and operations over rate. Top-k is free."""
    if limits.gather is None or limits.bf16 is None or limits.fp8 is None:
        return None
    config, workload, latent, index = data.config, data.workload, data.cache.latent, data.cache.index
    assert latent is not None and index is not None
    most = config.blocks * config.block_size if workload.blocks == "within" else max(workload.contexts)
    seen, counts = data.visible // config.ratio, (context // config.ratio for context in workload.contexts)
    keys = sum(min(count, most) for count in counts if count > config.topk)
    dots = int(seen[seen > config.topk].clamp(max=most).sum()) * config.index_heads
    rate = limits.bf16 if workload.index_format == "plain" else limits.fp8
    score = max(keys * index[0].nbytes / PAGE_SIZE / limits.read, dots * 2 * config.index_dim / rate)
    picked = seen.clamp(max=config.topk) * config.pool + data.visible % config.pool
    picks, row_bytes = int((picked + data.visible.clamp(max=config.window)).sum()), latent[0, 0].nbytes
    if config.window:
        distinct += sum(min(context, config.window + workload.new - 1) for context in workload.contexts)
    operations = picks * config.heads * 2 * (2 * config.latent_dim + config.rope_dim)
    return score + max(distinct * row_bytes / limits.read, picks * row_bytes / limits.gather, operations / limits.bf16)


def allowance_us(data: WorkloadData, limits: Ceilings) -> float:
    """One launch that reads the bf16 queries and their weights, and writes fp8 queries and scaled weights."""
    moved = data.index_q.nbytes + data.index_q.numel() + 2 * data.weights.nbytes
    return _QUANTISE_LAUNCH_US + moved / limits.read
