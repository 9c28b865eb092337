"""Lets GLM-5.3-Flash's linear attention and residual streams run on a CPU. The plugin has no part in either."""

import itertools
import os
from unittest import mock

import torch
from torch.nn.functional import normalize

_CHUNK = 64  # SGLang asks for a state by its number of these


def prepare() -> None:
    from sglang.kernels.ops.attention.fla import kda
    from sglang.kernels.ops.mamba import mamba_state_scatter_triton as scatter
    from sglang.srt.arg_groups import mamba_hook

    kda.chunk_kda = _prefill  # Triton's interpreter cannot run this one. Decode and verify keep SGLang's kernels
    for name in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):  # they refuse a CPU
        setattr(scatter, name, mock.patch.object(torch.Tensor, "is_xpu", True)(getattr(scatter, name)))
    torch.Tensor.pin_memory = torch.Tensor.clone
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    os.environ.update(SGLANG_OPT_USE_TILELANG_MHC_PRE="0", SGLANG_OPT_USE_TILELANG_MHC_POST="0")  # torch's instead


def _prefill(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, A_log, dt_bias, lower_bound, **asked):
    """The delta rule, token by token. A state is [heads, values, keys]."""
    q, k = (normalize(each[0].float(), dim=-1) for each in (q, k))
    decay = (lower_bound * (A_log.view(-1, 1).exp() * (g[0] + dt_bias.view(k.shape[1:]))).sigmoid()).exp()
    out, strength = torch.zeros_like(v), beta[0].float().sigmoid().unsqueeze(2)
    for request, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = initial_state[initial_state_indices[request]].float()
        for token in range(start, stop):
            if asked["track_state"] is not None and token - start == _CHUNK * asked["track_chunk_idx"][request]:
                asked["track_state"][request] = state
            state = state * decay[token].unsqueeze(1)
            error = v[0, token] - torch.einsum("hvk,hk->hv", state, k[token])
            state = state + torch.einsum("hv,hk->hvk", strength[token] * error, k[token])
            out[0, token] = torch.einsum("hvk,hk->hv", state, q[token]) * q.shape[2] ** -0.5
        initial_state[initial_state_indices[request]] = state
    return (out, None) if asked["output_intermediate_states"] else out
