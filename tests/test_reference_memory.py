"""The reference works in pieces, so that a CPU can serve a long prefill."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import portable_nsa as nsa


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


def test_no_tensor_grows_with_tokens_times_context():
    tokens, context = 512, 1 << 15  # 64 MiB of scores, and 128 MiB of picked rows
    config = nsa.Config(heads=1, index_heads=2, scale=0.1, latent_dim=24, rope_dim=8, index_dim=4)
    attn = nsa.SparseAttention(config, device="cpu", workspace_bytes=8 << 20)
    formats = {"latent_format": "plain", "index_format": "plain"}
    cache = nsa.Cache.allocate(config, context // 64, dtype=torch.float32, device="cpu", **formats)
    generator = torch.Generator().manual_seed(0)
    cache.index.normal_(generator=generator)
    plan = attn.plan(nsa.Batch.extend(torch.arange(context // 64)[None], [context - tokens], [tokens]))
    inputs = [torch.randn(tokens, *shape, generator=generator) for shape in ((1, 32), (32,), (2, 4), (4,), (2,))]
    with LargestTensor() as largest:
        attn(plan, cache, *inputs)
    assert 8 << 20 <= largest.nbytes <= 32 << 20
