"""Times a layer of each extended preset by graph replay: `select`, `attend`, and all with `pool` and `store`.

    python tools/time_models.py [--context 32768] [--kernels auto]

The whole layer's time includes a copy of each pooling state. It checks no result:
`portable-nsa run --model` does that.
"""

import argparse

import torch

import portable_nsa as nsa
from portable_nsa.bench.timing import time_us

PAGE_SIZE, COPIES = 256, 4


def stages(config, requests, new, context, kernels):
    attn = nsa.SparseAttention(config, kernels=kernels)
    device, width, tokens = attn.device, -(-context // PAGE_SIZE), requests * new

    def normal(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    table = torch.randperm(requests * width, dtype=torch.int32, device=device).view(requests, width)
    cache = nsa.Cache.allocate(config, table.numel(), page_size=PAGE_SIZE, device=device)
    window = nsa.Cache.allocate(config.sliding, table.numel(), page_size=PAGE_SIZE) if config.window else None
    widths = [512] * (config.stride > 1) + [128] * (config.ratio > 1)
    widths = [each * (1 + config.overlap) for each in widths]
    states = [attn.pool_state(requests, each) for each in widths]

    def writer(plan, count):
        rows, keys, pooled = normal(count, 512), normal(count, 128), [normal(count, each) for each in widths]

        def write():
            for state, values in zip(states, pooled, strict=True):
                attn.pool(plan, state, values, values)
            attn.store(plan, cache, rows, keys)
            if window:
                attn.store(plan, window, rows, None)

        return write

    for row in range(requests):
        prefill = nsa.Batch.extend(table, [0], [context - new], rows=[row], page_size=PAGE_SIZE)
        writer(attn.plan(prefill), context - new)()
    plan = attn.plan(nsa.Batch.extend(table, [context - new] * requests, [new] * requests, page_size=PAGE_SIZE))
    write, before = writer(plan, tokens), [state.clone() for state in states]
    q, index_q, weights = (
        normal(tokens, config.heads, 512),
        normal(tokens, config.index_heads, 128),
        normal(tokens, config.index_heads),
    )
    write()
    picks = attn.select(plan, cache, index_q, weights)
    calls = {"select": lambda: attn.select(plan, cache, index_q, weights, out=picks)}
    if config.blocks:
        blocks = picks.new_empty(tokens, config.blocks)
        calls["select blocks"] = lambda: attn.select(plan, cache, index_q, weights, blocks_out=blocks)
        calls["select within"] = lambda: attn.select(plan, cache, index_q, weights, within=blocks)
    calls["attend"] = lambda: attn.attend(plan, cache, q, picks, window=window)

    def layer():
        for state, saved in zip(states, before, strict=True):
            state.copy_(saved)  # the same step again would find its ring overwritten
        write(), calls["select"](), calls["attend"]()

    times = {name: time_us([call] * COPIES, device) for name, call in (calls | {"layer": layer}).items()}
    plan.check()
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--chunk", type=int, default=4096)
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--kernels", default="auto")
    args = parser.parse_args()
    steps = {"decode": (args.requests, 1), "verify": (args.requests, 4), "prefill": (1, args.chunk)}
    for model in ("glm-5.3-flash", "deepseek-v4", "deepseek-v4.1"):
        for step, sizes in steps.items():
            times = stages(nsa.Config.preset(model, args.tp), *sizes, args.context, args.kernels)
            print(f"{model:<14} {step:<8}", ", ".join(f"{name} {us:.1f} us" for name, us in times.items()), flush=True)
