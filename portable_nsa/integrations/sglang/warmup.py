"""Compiles and loads, before the first request, the kernels of the steps that no graph's capture has run."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context

from . import hy4_flash, indexer, kernels, pooled
from .backend import Backend


@torch.inference_mode()
def warm(backend: Backend, model: torch.nn.Module) -> dict[str, list[str]]:
    """Returns each operation's providers: prefill's, and then any other of decode and verify."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, (Indexer, *pooled.CLASSES))]
    config, device, providers = backend.attn.config, backend.attn.device, dict[str, list[str]]()
    zeros = torch.zeros(1, dtype=torch.bfloat16, device=device)
    if layers:
        layer = layers[0]
        keys = backend.pools.index(layer.layer_id, indexer.is_rotated(layer))
        weights = indexer.key_and_weights(layer, zeros.new_zeros(1, layer.hidden_size), zeros.long())[1]
    elif layer := next(iter(hy4_flash.instances(model, "FlashIndexPool")), None):
        keys, weights = hy4_flash.cache(layer, backend), zeros.float()
    else:  # a stage of a pipeline can reuse an earlier one's selection
        return {}
    sink = next((each for name, each in model.named_parameters() if name.endswith("learnable_sink_param")), None)
    rows, row = backend.pools.latent(layer.layer_id), config.latent_dim + config.rope_dim
    shapes = (config.heads, row), (row,), (config.index_heads, config.index_dim), (config.index_dim,)
    for step, tokens in _largest_steps(backend):
        backend.init_forward_metadata(step)
        q, latent, index_q, index_k = (zeros.new_zeros(tokens, *shape) for shape in shapes)
        backend.attn.warm(backend.plan, rows, q, latent, None, None, None, sink=sink)
        for each in layers if config.pool > 1 else ():  # which also allocates each one's state
            pooled.keys(each, zeros.new_zeros(tokens, each.hidden_size), backend)
        # `warm` wants latent rows in the same cache as the keys.
        backend.attn.store(backend.plan, keys, None, index_k)
        backend.plan.update(backend.to_batch(step).split(at=0)[0])
        hy4_flash.warm(backend, model, rows, tokens)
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
