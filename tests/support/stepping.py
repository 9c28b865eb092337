"""What the speculation and split tests share: caches with a history, and ways to run a step as an engine would."""

import contextlib
import copy
import dataclasses

import torch

import portable_nsa as nsa

ON_GPU = torch.cuda.is_available()
# A real geometry on a GPU, so that the tuned kernels serve.
CONFIG = nsa.Config.preset("glm-5", tp=8)
if not ON_GPU:
    CONFIG = dataclasses.replace(CONFIG, heads=2, index_heads=4, topk=48)


def is_interpreted(kernels):
    return not ON_GPU and kernels != "reference"


@contextlib.contextmanager
def no_waiting(kernels="auto"):
    """Makes torch raise on any wait for the GPU. Only the reference may wait."""
    if not ON_GPU or kernels == "reference":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(step, kernels="auto"):
    """A function that replays `step` as a graph where there are graphs, and returns what the step returned."""
    if not ON_GPU or kernels == "reference":
        return step
    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay():
        graph.replay()
        return result

    return replay


def at_once(*jobs):
    """Each job's result. On a GPU each runs on a stream of its own."""
    if not ON_GPU:
        return [job() for job in jobs]
    main, streams, results = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in jobs], []
    for job, stream in zip(jobs, streams, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results.append(job())
    for stream in streams:
        main.wait_stream(stream)
    return results


def layer_inputs(tokens, device, seed):
    """q, latent, index_q, index_k and index_weights."""
    generator, width = torch.Generator(device).manual_seed(seed), CONFIG.latent_dim + CONFIG.rope_dim
    shapes = (CONFIG.heads, width), (width,), (CONFIG.index_heads, CONFIG.index_dim), (CONFIG.index_dim,)
    rows = [torch.randn(tokens, *shape, generator=generator, device=device).bfloat16() for shape in shapes]
    return [*rows, torch.rand(tokens, CONFIG.index_heads, generator=generator, device=device)]


def history(requests, length, device, page_size=64, seed=0, **formats):
    """A table of scattered pages for at least `length` positions, and a cache with a random row in every slot."""
    pages = requests * -(-length // page_size)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(requests, -1).int().to(device)
    cache = nsa.Cache.allocate(CONFIG, pages, page_size=page_size, device=device, **formats)
    attn = nsa.SparseAttention(CONFIG, device=device, kernels="reference")
    batch = nsa.Batch.extend(table, [0] * requests, [table.shape[1] * page_size] * requests, page_size=page_size)
    _, latent, _, index_k, _ = layer_inputs(batch.num_tokens, device, seed)
    attn.store(attn.plan(batch), cache, latent, index_k)
    return table, cache


def clone(cache):
    return copy.deepcopy(cache)


def same_bytes(cache, other):
    pairs = (cache.latent, other.latent), (cache.index, other.index)
    return all(torch.equal(left.view(torch.uint8), right.view(torch.uint8)) for left, right in pairs)
