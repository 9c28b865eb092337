"""No kernel compiles again because a length or a batch size changed, beyond a few fixed buckets.

Triton cannot both interpret and compile in one process, so the sweep runs as a script. It notes each variant that a
launch asks for, and compiles and runs none.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.contract.schedule import MAX_GROUP

CONFIG = nsa.Config.preset("glm-5", tp=8)
MOST_BUCKETS = MAX_GROUP  # scoring has a variant for each size of group


def step(kernels, prefixes, new, *, width=3169, pages=64, trees=False):
    """A layer, and for drafts their verdict. The lengths are slices, as an engine's are, so their alignment varies."""
    requests = len(prefixes)
    table = torch.zeros(requests, width, dtype=torch.int32)
    lengths = torch.tensor([0] * (requests % 4) + prefixes, dtype=torch.int32)[requests % 4 :]
    if isinstance(new, int):
        batch = nsa.Batch.verify(table, lengths, new, parents=[-1] + [0] * (new - 1) if trees else None)
    else:
        batch = nsa.Batch.extend(table, lengths, new)
    attn, cache = (
        nsa.SparseAttention(CONFIG, device="cpu", kernels=kernels),
        nsa.Cache.allocate(CONFIG, pages, device="cpu"),
    )
    plan, shapes = attn.plan(batch), ((8, 576), (576,), (32, 128), (128,), (32,))
    attn(plan, cache, *(torch.empty(batch.num_tokens, *shape, dtype=torch.bfloat16) for shape in shapes))
    nsa.topk(torch.empty(requests, width * 64), lengths, CONFIG.topk, kernels=kernels)
    if isinstance(new, int):
        drafts, logits = torch.zeros(requests, new, dtype=torch.int64), torch.empty(requests, new, 1000)
        attn.commit(plan, cache, nsa.accept(drafts, logits, plan=plan, temperature=1.0, top_p=0.9, kernels=kernels))


def sweep(kernels, variants):
    def counts(steps):
        variants.clear()
        for arguments, options in steps:
            step(kernels, *arguments, **options)
        return {name: len(keys) for name, keys in variants.items()}

    lengths = [0, 1, 2, 15, 16, 17, 64, 2047, 2048, 4096, 99999, 202748]
    sizes = [*range(1, 36), 48, 63, 64, 65, 127, 128, 200, 256, 513]
    return {
        "one step": counts([(([5] * 3, 4), {"trees": True})]),
        "lengths": counts((([length] * 3, 4), {"trees": True, "pages": length % 19 + 1}) for length in lengths),
        "table widths": counts((([5] * 3, 4), {"width": width}) for width in (1, 16, 33, 64, 1000, 3169, 16384)),
        "verify sizes": counts((([5000] * size, 4), {"trees": True}) for size in sizes),
        "decode sizes": counts((([5000] * size, 1), {}) for size in sizes),
        "prefill sizes": counts((([0, 5000][: size % 2 + 1], [size * 3] * (size % 2 + 1)), {}) for size in sizes),
    }


def missed_by_warming(kernels, variants, heads, new):
    """The kernels with a variant that some size needs and `warm` did not launch."""
    config, requests = nsa.Config.preset("glm-5", tp=64 // heads), 300 // new
    attn, cache = (
        nsa.SparseAttention(config, device="cpu", kernels=kernels),
        nsa.Cache.allocate(config, 64, device="cpu"),
    )
    table, parents = torch.zeros(requests, 512, dtype=torch.int32), [-1, 0, 0, 1] if new > 1 else None
    shapes = (heads, 576), (576,), (32, 128), (128,), (32,)
    inputs = [torch.empty(requests * new, *shape, dtype=torch.bfloat16) for shape in shapes]
    plan = attn.plan(nsa.Batch.verify(table, [5000] * requests, new, parents=parents))
    variants.clear()
    attn.warm(plan, cache, *inputs)
    warmed = {name: set(keys) for name, keys in variants.items()}
    for size in range(1, requests + 1):
        plan.update(nsa.Batch.verify(table, [5000] * size, new, parents=parents))
        attn(plan, cache, *(rows[: size * new] for rows in inputs))
        attn.commit(plan, cache, mock.Mock(path=torch.zeros(size, new, dtype=torch.int64)))
    return [name for name, keys in variants.items() if keys != warmed.get(name)]


def main():
    import triton

    from ci.hardware.cards import CARDS, pretend
    from portable_nsa.backends.cuda.jit import driver
    from portable_nsa.backends.cuda.jit import program as jit

    variants = defaultdict(set)

    def note_triton(*, key, fn, **_):
        variants[fn.name].add(key)
        return True

    def note_cuda(program, *_, **__):
        variants[f"{program.name}.cu"].add(program)

    triton.knobs.runtime.jit_cache_hook = note_triton
    with (
        pretend(CARDS["sm_90"], launch=None),
        mock.patch.multiple(jit.Program, launch=note_cuda, cubin=b""),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        mock.patch.object(driver, "_call"),
        mock.patch.object(driver.ctypes, "string_at", return_value=b""),
    ):
        choices = "portable", "native"
        missed = [missed_by_warming(kernels, variants, *kind) for kernels in choices for kind in ((8, 4), (64, 1))]
        print(json.dumps({"sweeps": {kernels: sweep(kernels, variants) for kernels in choices}, "missed": missed}))


def test_lengths_need_one_variant_and_batch_sizes_a_few_that_warm_covers():
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    found, missed = json.loads(subprocess.check_output([sys.executable, __file__], env=environment)).values()
    assert missed == [[]] * 4
    assert "score.cu" in found["native"]["one step"]
    for kernels, sweeps in found.items():
        assert len(sweeps["one step"]) >= 7, "each operation launches a kernel"
        assert sweeps["lengths"] == sweeps["one step"], kernels
        for name, counts in sweeps.items():
            assert max(counts.values()) <= MOST_BUCKETS, (kernels, name, counts)


def test_warm_writes_nothing(device):
    attn, cache = nsa.SparseAttention(CONFIG, device=device), nsa.Cache.allocate(CONFIG, 2, device=device)
    plan = attn.plan(nsa.Batch.verify(torch.tensor([[1, 0]], device=device), [62], 3, parents=[-1, 0, 0]))
    shapes = (8, 576), (576,), (32, 128), (128,), (32,)
    q, latent, *index = (torch.randn(3, *shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    attn.warm(plan, cache, q, latent, *index)
    attn.warm(plan, cache, q.split((512, 64), -1), latent, None, None, None, return_lse=True)
    assert not cache.latent.any() and not cache.index.any()
    assert plan.slots.tolist() == [126, 127, 0]
    with pytest.raises(nsa.InputError, match="index_weights"):
        attn.warm(plan, cache, q, latent, *index[:2], None)


if __name__ == "__main__":
    main()
