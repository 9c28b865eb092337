"""`enable`, and the decoder's `forward`, which plans each call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import masking_utils

import portable_nsa as nsa

from . import documents, modules
from .architectures import ARCHITECTURES
from .cache import MOST_DRAFTS, PagedLayer
from .runtime import Runtime
from .step import Forward

# The fields of Config that an architecture may lack, each with its value when off and the keys that ask for it.
_RULES = {
    "pool": (1, "index_kpool or use_compressed_indexer"),
    "initial": (0, "index_init_tokens"),
    "local": (0, "index_local_tokens"),
    "blocks": (0, "candidate_topk_blocks"),
    "window": (0, "compress_ratios"),
}
# How transformers masks the kinds of layer that keep its own attention.
_MASKS = {
    "full_attention": "create_causal_mask",
    "sliding_attention": "create_sliding_window_causal_mask",
    "linear_attention": "create_recurrent_attention_mask",
}


def enable(
    model: Any, *, latent_format: str = "plain", index_format: str = "plain", kernels: str | dict[str, str] = "auto"
) -> None:
    """Makes a model with a DSA indexer run on the library, for inference: bare, with a head, or multimodal.

    It changes this model only, and none of its weights. The formats are those of `Cache.allocate`, and by default
    round nothing. `kernels` is `SparseAttention`'s. A second call replaces the options.
    """
    decoder = _decoder(model)
    architecture = ARCHITECTURES[decoder.config.model_type]
    if tuple(map(int, transformers.__version__.split(".")[:2])) < architecture.since:
        oldest = ".".join(map(str, architecture.since))
        raise nsa.UnsupportedError(f"transformers: expected {oldest} or later, got {transformers.__version__}")
    # The model rotates, and each layer has its own scale, so the reader need not judge the RoPE block.
    layers = nsa.Config.layers(decoder.config.to_dict() | {"rope_parameters": None, "rope_scaling": None})
    if any(getattr(each, "tp_size", None) not in (None, 1) for each in model.modules()):
        raise nsa.UnsupportedError("portable_nsa does not support transformers' tensor parallelism. Use a device_map")
    served = [index for index, layer in enumerate(layers) if architecture.serves(layer)]
    if not served:
        raise nsa.InputError("model: expected a layer with an indexer, got none")
    runtime = Runtime(layers, served, (latent_format, index_format), kernels)
    for index in served:  # all of this raises before anything is changed
        _check_layer(decoder, runtime, index)
    for config in {layers[index].config for index in served}:
        assert config is not None
        stored = {"latent_format": latent_format, "index_format": index_format, "device": "cpu"}
        nsa.Cache.page_bytes(config, page_size=runtime.page_size, **stored)
        nsa.SparseAttention(config, device="cpu", kernels=kernels)
    _replace_forward(decoder, _decode, runtime)
    for index in served:
        _replace_forward(decoder.layers[index].self_attn, _attend, architecture)


def _decoder(model: Any) -> Any:
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        known = isinstance(module, transformers.PreTrainedModel) and module.config.model_type in ARCHITECTURES
        if known and hasattr(module, "layers"):
            return module
    raise nsa.InputError(
        f"model: expected one whose decoder is of type {', '.join(ARCHITECTURES)}, got {type(model).__name__}"
    )


def _check_layer(decoder: Any, runtime: Runtime, index: int) -> None:
    """The config must say what the modules do. transformers ignores a key that its architecture lacks."""
    name, module, layer = decoder.config.model_type, decoder.layers[index].self_attn, runtime.layers[index]
    architecture = ARCHITECTURES[name]
    for rule, (off, keys) in _RULES.items():
        if getattr(layer.config, rule) != off and rule not in architecture.rules:
            raise nsa.InputError(f"model: its config sets {keys}, which transformers' {name} does not implement")
    selects, stores = architecture.indexer(module) is not None, not getattr(module, "is_kv_shared_layer", False)
    if (selects, stores) != (layer.keys == index, layer.rows == index):
        raise nsa.InputError(f"model: its config and its modules disagree on whose rows or picks layer {index} uses")
    between = runtime.layers[(layer.rows or 0) + 1 : index]
    if not stores and any(
        each.rows in runtime.shared_sources - {layer.rows} and each.config == layer.config for each in between
    ):
        raise nsa.UnsupportedError(
            f"kv_source_layers: transformers gives layer {index} a later layer's rows than this names"
        )
    if not _is_stock(module) and modules.forward_function(module) is not _attend:
        raise nsa.UnsupportedError(f"portable_nsa does not support layer {index}'s self_attn, with its own forward")


def _attend(
    module: Any, architecture: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, **options: Any
) -> Any:
    step = next(iter(attention_mask.values())) if isinstance(attention_mask, dict) else attention_mask
    return architecture.forward(module, hidden_states, position_embeddings, step, options)


def _is_stock(module: Any) -> bool:
    return modules.forward_function(module).__module__.startswith("transformers.models.")


def _replace_forward(module: Any, forward: Callable[..., Any], *args: Any) -> None:
    setattr(module, modules.forward_name(module), functools.partial(forward, module, *args))


def _decode(decoder: Any, runtime: Runtime, *args: Any, **kwargs: Any) -> Any:
    original = type(decoder).forward
    names = _parameters(original)
    kwargs |= dict(zip(names, args, strict=False))
    inputs = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    if inputs is None:
        raise nsa.InputError("input_ids, inputs_embeds: expected one of them, got neither")
    _refuse_unsupported(decoder, runtime, kwargs)

    cache_name = "cache" if "cache" in names else "past_key_values"  # later versions renamed it, and take both
    given = [cache for name in ("cache", "past_key_values") if (cache := kwargs.pop(name, None)) is not None]
    use_cache = decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    cache = given[0] if given else transformers.DynamicCache(config=decoder.config) if use_cache else None
    layers = _paged_layers(decoder, runtime, cache)
    mask = _mask(kwargs.get("attention_mask"), layers[runtime.served[0]].mask, *inputs.shape[:2])
    past = mask.shape[1] - inputs.shape[1]
    starts = documents.starts(kwargs, mask[:, past:], past)
    _refuse_layouts(runtime, mask, starts is not None)
    if kwargs.get("position_ids") is None:
        own = ARCHITECTURES[decoder.config.model_type].position_ids(runtime.layers, mask)
        own = own if starts is None else documents.positions(starts, mask)
        kwargs["position_ids"] = None if own is None else own[:, past:].to(inputs.device)

    # A dict counts as masks that are ready, so no [tokens, context] mask is built and each layer is handed the step.
    step = Forward(runtime, layers, mask, inputs.shape[1], starts)
    masks = {decoder.config.layer_types[index]: step for index in runtime.served}
    for kind in set(decoder.config.layer_types) - set(masks):
        like = torch.empty(*inputs.shape[:2], 0, dtype=decoder.dtype, device=inputs.device)
        masks[kind] = getattr(masking_utils, _MASKS[kind])(decoder.config, like, kwargs.get("attention_mask"), cache)
    kwargs |= {"attention_mask": masks, cache_name: cache}
    with torch.no_grad():
        result = original(decoder, **kwargs)
    step.finish()
    if torch.is_grad_enabled() and (inputs.requires_grad or any(p.requires_grad for p in decoder.parameters())):
        result[0].requires_grad_().register_hook(_refuse_gradients)  # or `backward` would quietly stop at the head
    return result


def _refuse_gradients(gradient: Tensor) -> None:
    raise nsa.UnsupportedError("portable_nsa does not support gradients through the decoder")


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _refuse_unsupported(decoder: Any, runtime: Runtime, kwargs: dict[str, Any]) -> None:
    if decoder.training:
        raise nsa.UnsupportedError("portable_nsa does not support training: it has no gradients. Call model.eval()")
    if decoder.config.output_attentions if kwargs.get("output_attentions") is None else kwargs["output_attentions"]:
        raise nsa.UnsupportedError("portable_nsa does not support output_attentions: the weights are never formed")
    for index in runtime.served:
        for name, part in ARCHITECTURES[decoder.config.model_type].skipped(decoder.layers[index].self_attn).items():
            if part is not None and (modules.has_own_hooks(part) or not _is_stock(part)):
                raise nsa.UnsupportedError(
                    f"portable_nsa does not support a hook on layer {index}'s {name}, or another forward for it"
                )


def _refuse_layouts(runtime: Runtime, mask: Tensor, packed: bool) -> None:
    if packed and (runtime.has_rings or len(runtime.served) < len(runtime.layers)):
        raise nsa.UnsupportedError(
            "portable_nsa does not support packed sequences in a model with pooling, a window or other kinds of layer"
        )
    if runtime.window and (mask.diff(prepend=mask[:, :1] & False) & mask).sum(1).max() > 1:
        raise nsa.UnsupportedError(
            "portable_nsa does not support padding between a sequence's tokens in a model with a window, "
            "since transformers counts it as part of the window"
        )


def _paged_layers(decoder: Any, runtime: Runtime, cache: Any) -> dict[int, PagedLayer]:
    """The served layers of the cache. An empty `DynamicCache` gets them in place, so whoever holds it sees them."""
    architecture, formats = ARCHITECTURES[decoder.config.model_type], {}
    for index in runtime.served:
        module = decoder.layers[index].self_attn
        formats[index] = runtime.formats(index, module.scaling, architecture.indexer(module))
    if cache is not None and (type(cache) is not transformers.DynamicCache or cache.offloading):
        kind = f"{'an offloaded' if getattr(cache, 'offloading', False) else 'a'} {type(cache).__name__}"
        raise nsa.UnsupportedError(
            f"portable_nsa does not support {kind}. Leave the cache to it, or pass a DynamicCache"
        )
    if cache is not None and cache.get_seq_length():
        layers = {index: layer for index, layer in enumerate(cache.layers) if isinstance(layer, PagedLayer)}
        if {index: layer.formats for index, layer in layers.items()} != formats:
            raise nsa.InputError("cache: expected an empty one, or one that this model filled with its present options")
        first = layers[runtime.served[0]]
        if first.packed:
            raise nsa.UnsupportedError("portable_nsa does not support continuing a cache of packed sequences")
        if runtime.has_rings and (lost := first.written - first.get_seq_length()) >= MOST_DRAFTS:
            raise nsa.InputError(
                f"cache: {lost} tokens were taken back from it, by crop or by a call that failed, but this model's "
                f"windows and unfinished groups reach back over only {MOST_DRAFTS - 1}. Fill a new one"
            )
        return layers
    layers = {index: PagedLayer(each) for index, each in formats.items()}
    if cache is not None:
        own = cache.layers
        if len(own) != len(runtime.layers) and len(layers) < len(runtime.layers):
            own = transformers.DynamicCache(config=decoder.config).layers
        cache.layers = [layers[index] if index in layers else own[index] for index in range(len(runtime.layers))]
    return layers


def _mask(given: Any, cached: Tensor, sequences: int, new: int) -> Tensor:
    """Which columns are real tokens, cached ones first. It is copied to the host, which sizes the cache."""
    past = cached.shape[1]
    if past and len(cached) != sequences:
        raise nsa.InputError(f"cache: expected one of {sequences} sequences, like the input, got {len(cached)}")
    if given is None:
        given = torch.ones(sequences, past + new)
    if not isinstance(given, Tensor) or given.dim() != 2:
        raise nsa.UnsupportedError("portable_nsa does not support a custom attention_mask, only a 2-D one for padding")
    if given.shape != (sequences, past + new):
        raise nsa.InputError(f"attention_mask: expected shape {[sequences, past + new]}, got {list(given.shape)}")
    mask = given.cpu() != 0
    if past and not torch.equal(mask[:, :past], cached):
        raise nsa.InputError(
            "attention_mask: expected the cached tokens to be masked as they were when they were stored"
        )
    return mask
