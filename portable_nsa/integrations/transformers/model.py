"""`enable`, and the decoder's `forward`, which plans each call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import portable_nsa as nsa

from . import attention, documents, modules
from .cache import Formats, PagedLayer
from .runtime import Runtime
from .step import Forward

_OLDEST = (5, 17)
_FORWARDS: dict[str, Callable[..., Any]] = {
    "deepseek_v32": attention.deepseek_forward,
    "glm_moe_dsa": attention.glm_forward,
}


def enable(
    model: Any, *, latent_format: str = "plain", index_format: str = "plain", kernels: str | dict[str, str] = "auto"
) -> None:
    """Makes a `DeepseekV32ForCausalLM` or `GlmMoeDsaForCausalLM` run on the library, for inference.

    It changes this model only, and none of its weights. The formats are those of `Cache.allocate`, and by default
    round nothing. `kernels` is `SparseAttention`'s. A second call replaces the options.
    """
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise nsa.UnsupportedError(f"transformers: expected 5.17 or later, got {transformers.__version__}")
    if hasattr(model, "get_base_model"):  # PEFT's wrapper
        model = model.get_base_model()
    if not isinstance(model, transformers.PreTrainedModel) or model.config.model_type not in _FORWARDS:
        raise nsa.InputError(
            f"model: expected a DeepseekV32ForCausalLM or a GlmMoeDsaForCausalLM, got {type(model).__name__}"
        )
    decoder = model.base_model
    # The model rotates, and each layer has its own scale, so the reader need not judge the RoPE block.
    config = nsa.Config.from_pretrained(model.config.to_dict() | {"rope_parameters": None, "rope_scaling": None})
    if getattr(model, "tp_size", None) not in (None, 1):
        raise nsa.UnsupportedError("portable_nsa does not support transformers' tensor parallelism. Use a device_map")
    if decoder.layers[0].self_attn.indexer is None:
        raise nsa.InputError("model: expected an indexer in the first layer, which has no selection to share")
    nsa.Cache.allocate(config, 1, latent_format=latent_format, index_format=index_format, device="cpu")
    nsa.SparseAttention(config, device="cpu", kernels=kernels)  # both raise before anything is changed
    for index, layer in enumerate(decoder.layers):
        if not _is_stock(layer.self_attn) and modules.forward_function(layer.self_attn) not in _FORWARDS.values():
            raise nsa.UnsupportedError(f"portable_nsa does not support layer {index}'s self_attn, with its own forward")
    _replace_forward(decoder, _decode, Runtime(Formats(config, latent_format, index_format), kernels))
    for layer in decoder.layers:
        _replace_forward(layer.self_attn, _FORWARDS[model.config.model_type])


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
    _refuse_unsupported(decoder, kwargs)

    cache_name = "cache" if "cache" in names else "past_key_values"  # later versions renamed it, and take both
    given = [cache for name in ("cache", "past_key_values") if (cache := kwargs.pop(name, None)) is not None]
    use_cache = decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    cache = given[0] if given else transformers.DynamicCache(config=decoder.config) if use_cache else None
    layers = _paged_layers(decoder, runtime, cache)
    mask = _mask(kwargs.get("attention_mask"), layers[0].mask, *inputs.shape[:2])
    past = mask.shape[1] - inputs.shape[1]
    starts = documents.starts(kwargs, mask[:, past:], past)
    if starts is not None and kwargs.get("position_ids") is None:
        kwargs["position_ids"] = documents.positions(starts, mask).to(inputs.device)

    # A dict counts as masks that are ready, so no [tokens, context] mask is built and each layer is handed the step.
    step = Forward(runtime, layers, mask, inputs.shape[1], starts)
    kwargs |= {"attention_mask": dict.fromkeys(decoder.config.layer_types, step), cache_name: cache}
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


def _refuse_unsupported(decoder: Any, kwargs: dict[str, Any]) -> None:
    if decoder.training:
        raise nsa.UnsupportedError("portable_nsa does not support training: it has no gradients. Call model.eval()")
    if decoder.config.output_attentions if kwargs.get("output_attentions") is None else kwargs["output_attentions"]:
        raise nsa.UnsupportedError("portable_nsa does not support output_attentions: the weights are never formed")
    for index, layer in enumerate(decoder.layers):
        indexer = layer.self_attn.indexer  # its projections are called, but it is not
        if indexer is not None and (modules.has_own_hooks(indexer) or not _is_stock(indexer)):
            raise nsa.UnsupportedError(
                f"portable_nsa does not support a hook on layer {index}'s indexer, or another forward for it"
            )


def _paged_layers(decoder: Any, runtime: Runtime, cache: Any) -> list[PagedLayer]:
    """The cache's layers. An empty `DynamicCache` gets paged ones in place, so whoever holds it sees them."""
    formats = [runtime.formats(layer.self_attn) for layer in decoder.layers]
    if cache is not None and (type(cache) is not transformers.DynamicCache or cache.offloading):
        kind = f"{'an offloaded' if getattr(cache, 'offloading', False) else 'a'} {type(cache).__name__}"
        raise nsa.UnsupportedError(
            f"portable_nsa does not support {kind}. Leave the cache to it, or pass a DynamicCache"
        )
    if cache is not None and cache.get_seq_length():
        if [layer.formats if isinstance(layer, PagedLayer) else None for layer in cache.layers] != formats:
            raise nsa.InputError("cache: expected an empty one, or one that this model filled with its present options")
        if cache.layers[0].packed:
            raise nsa.UnsupportedError("portable_nsa does not support continuing a cache of packed sequences")
        return cache.layers
    layers = [PagedLayer(formats[i], layer.self_attn.indexer is not None) for i, layer in enumerate(decoder.layers)]
    if cache is not None:
        cache.layers = layers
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
