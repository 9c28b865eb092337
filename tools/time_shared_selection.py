"""Times each rank's share of a selection on one GPU, and prints the table of docs/shared-selection.md.

The ranks take turns in torch's fake process group, whose all-gather only copies on this GPU. So the exchange is not
measured. Its column is the estimate by which the SGLang plugin decides.
"""

import functools

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import portable_nsa as nsa
from portable_nsa.bench import timing, workloads
from portable_nsa.integrations.plugins import exchange_seconds

RANKS, ROWS = 8, ("3", "4", "ragged", "7", "prefill-160k")


def times_us(workload: workloads.Workload) -> tuple[float, float, float]:
    """A layer on one rank alone, a layer on the slowest rank, and what a step's first layer adds to that."""
    config, pages = workload.config, workload.pages
    attn, cache = nsa.SparseAttention(config), nsa.Cache.allocate(config, len(pages) * max(pages))
    table = torch.randperm(len(pages) * max(pages), device="cuda").int().view(len(pages), -1)
    for row, context in enumerate(workload.contexts):
        keys = torch.randn(context, config.index_dim, device="cuda").bfloat16()
        attn.store(attn.plan(nsa.Batch.extend(table, [0], [context], rows=[row])), cache, None, keys)
    plan = attn.plan(nsa.Batch.verify(table, [context - workload.new for context in workload.contexts], workload.new))
    index_q = torch.randn(workload.tokens, config.index_heads, config.index_dim, device="cuda").bfloat16()
    select = functools.partial(attn.select, plan, cache, index_q, torch.randn(index_q.shape[:2], device="cuda"))
    flush = torch.zeros(64 << 20, dtype=torch.int32, device="cuda").sum  # so that no layer finds its keys in L2

    def layers_us(call: timing.Call) -> tuple[float, float]:
        one, five = (count * timing.time_us([lambda: (flush(), call())] * count) for count in (1, 5))
        return (five - one) / 4 - timing.time_us([flush] * 4), one - (five - one) / 4

    shares = []
    for rank in range(RANKS):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
        shares.append(layers_us(functools.partial(select, group=dist.group.WORLD)))
        dist.destroy_process_group()
    return layers_us(select)[0], *max(shares)


def main() -> None:
    print("| Step | Alone, measured | A rank, measured | Exchange, estimated | Once a step, measured |")
    print("|---|---|---|---|---|")
    for workload in workloads.named(ROWS):
        alone, rank, once = times_us(workload)
        exchange = 1e6 * exchange_seconds(workload.tokens, workload.config.topk, RANKS, nvlink=True)
        step = f"Row {workload.name}, {len(workload.contexts)} x {workload.new} at {max(workload.contexts) >> 10}K"
        print(f"| {step} | {alone:,.0f} | {rank:,.0f} | {exchange:,.0f} | {once:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
