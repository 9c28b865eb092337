"""torch's process-wide settings, which engines change, leave a step's results as they are."""

import pytest
import torch
from support.modes import MODES

import portable_nsa as nsa

CONFIG = nsa.Config(heads=2, index_heads=2, scale=0.1, topk=8, latent_dim=128, rope_dim=16, index_dim=32)


def step(device, kernels, inputs, logits, uniforms):
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    cache = nsa.Cache.allocate(CONFIG, 1, page_size=32, device=device)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    plan = attn.plan(nsa.Batch.verify(table, [12], 3, parents=[-1, 0, 0], page_size=32))
    outputs = attn(plan, cache, *inputs, return_lse=True)
    drafts = torch.tensor([[0, 1, 2]], device=device)
    result = nsa.accept(drafts, logits, plan=plan, temperature=[0.7], top_p=0.9, uniforms=uniforms, kernels=kernels)
    attn.commit(plan, cache, result)
    return *outputs, *result, cache.latent, cache.index


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_changes_no_bit(device, kernels, mode):
    torch.manual_seed(0)
    inputs = [torch.randn(3, *shape).to(device, torch.bfloat16) for shape in ((2, 144), (144,), (2, 32), (32,), (2,))]
    arguments = device, kernels, inputs, torch.randn(1, 3, 5).to(device), torch.rand(1, 3).to(device)
    with MODES[mode](device):
        got = step(*arguments)
    torch.testing.assert_close(got, step(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("made", ["in inference mode", "with a gradient"])
@pytest.mark.parametrize("requests", [0, 1])
@pytest.mark.parametrize("stride", [1, 2])
def test_tensors_are_written_however_they_were_made(device, kernels, made, requests, stride):
    with torch.inference_mode(made == "in inference mode"):
        cache = nsa.Cache.allocate(CONFIG, 1, page_size=32, device=device)
        out = torch.full((1, 2, 128 * stride), 5, dtype=torch.bfloat16, device=device)
        out = out.requires_grad_(made == "with a gradient")[..., ::stride]
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    plan = attn.plan(nsa.Batch.decode(table, [0] * requests, page_size=32))
    shapes = (2, 144), (144,), (2, 32), (32,), (2,)
    attn(plan, cache, *(torch.ones(1, *shape, dtype=torch.bfloat16, device=device) for shape in shapes), out=out)
    cache.move([0], [1])
    assert (out == requests).all() and cache.latent[0, 1].any() == cache.index.any() == requests
