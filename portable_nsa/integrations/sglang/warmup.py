"""Compiles and loads, before the first request, the kernels of the steps that no graph's capture has run."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context

from . import indexer, kernels
from .backend import Backend


@torch.inference_mode()
def warm(backend: Backend, model: torch.nn.Module) -> dict[str, list[str]]:
    """Returns each operation's providers: prefill's, and then any other of decode and verify."""
    layer = next((module for module in model.modules() if isinstance(module, Indexer)), None)
    if layer is None:  # a stage of a pipeline can reuse an earlier one's selection
        return {}
    config, device, providers = backend.attn.config, backend.attn.device, dict[str, list[str]]()
    rows, keys = backend.pools.latent(layer.layer_id), backend.pools.index(layer.layer_id, indexer.is_rotated(layer))
    hidden = torch.zeros(1, layer.hidden_size, dtype=torch.bfloat16, device=device)
    weights = indexer.key_and_weights(layer, hidden, torch.zeros(1, dtype=torch.int64, device=device))[1]
    row = config.latent_dim + config.rope_dim
    shapes = (config.heads, row), (row,), (config.index_heads, config.index_dim), (config.index_dim,)
    for step, tokens in _largest_steps(backend):
        backend.init_forward_metadata(step)
        q, latent, index_q, index_k = (hidden.new_zeros(tokens, *shape) for shape in shapes)
        backend.attn.warm(backend.plan, rows, q, latent, None, None, None)
        # `warm` wants latent rows in the same cache as the keys.
        backend.attn.store(backend.plan, keys, None, index_k)
        backend.plan.update(backend.to_batch(step).split(at=0)[0])
        while tokens:
            inputs = backend.plan, keys, index_q[:tokens], weights.new_zeros(tokens, config.index_heads)
            backend.attn.select(*inputs)
            if backend.ranks:  # which also connects them
                backend.attn.select(*inputs, group=backend.ranks.device_group)
            tokens = tokens * 7 // 8
        for cache in (keys, rows):
            for operation, name in kernels.serving(backend.attn.explain(backend.plan, cache)).items():
                providers[operation] = list(dict.fromkeys([*providers.get(operation, ()), name]))
    return providers


def _largest_steps(backend: Backend) -> list[tuple[Any, int]]:
    """One of each kind, with its tokens. Their requests are padding."""
    arguments = get_context().resolved_server_args_dict()
    chunk, drafts = arguments["chunked_prefill_size"] or -1, arguments["speculative_num_draft_tokens"]
    most_requests = len(backend.table.pages) - 1
    kinds = [(ForwardMode.EXTEND, 1, chunk if chunk > 0 else arguments["max_prefill_tokens"])]
    kinds += [
        (ForwardMode.DECODE, most_requests, 1),
        *([(ForwardMode.TARGET_VERIFY, most_requests, drafts)] if drafts else []),
    ]
    steps = []
    for mode, requests, new in kinds:
        zeros = torch.zeros(requests, dtype=torch.int64, device=backend.attn.device)
        step = SimpleNamespace(
            forward_mode=mode,
            req_pool_indices=zeros,
            seq_lens=zeros,
            seq_lens_cpu=None,
            extend_seq_lens=zeros.int() + new,
            extend_seq_lens_cpu=[new] * requests,
            spec_info=SimpleNamespace(draft_token_num=new),
        )
        steps.append((step, requests * new))
    return steps
