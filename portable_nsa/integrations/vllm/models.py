"""vLLM's own models for this platform, built with the plugin's attention modules."""

import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch
import vllm
from vllm.distributed import get_world_group
from vllm.models import deepseek_v32 as stock
from vllm.v1.worker.gpu.async_utils import AsyncOutput

import portable_nsa as nsa

from .. import plugins
from . import layers, options
from .backend import Passes

logger = logging.getLogger("vllm.portable_nsa")  # vLLM shows only its own loggers

_CODE = sys.modules[stock.DeepseekV32ForCausalLM.__module__]
_VENDOR = _CODE.__name__.split(".")[-2]
_ATTENTION_NAME = "DeepseekV32MLAAttention" if _VENDOR == "amd" else "DeepseekV32Attention"
_ATTENTION = layers.for_rocm(getattr(_CODE, _ATTENTION_NAME)) if _VENDOR == "amd" else layers.CudaAttention


class Target(stock.DeepseekV32ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        with _building(vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        first = _connect(self, vllm_config, drafts=False)
        if get_world_group().is_first_rank:
            logger.info(
                "portable_nsa %s serves DSA in vLLM %s: %d heads a rank, %s latent rows, kernels=%s",
                nsa.__version__,
                vllm.__version__,
                first.num_heads,
                first.impl.latent_format,
                first.impl.passes.kernels,
            )


class Draft(stock.DeepseekV32MTP):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        with _building(vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        _connect(self, vllm_config, drafts=True)


@contextlib.contextmanager
def _building(config: Any) -> Iterator[None]:
    """The decoder layer names its attention class outright. The options are final by now, so they are checked again."""
    generic = [] if _VENDOR in ("nvidia", "amd") else ["vLLM's platform is neither CUDA nor ROCm"]
    plugins.refuse([*options.objections(config), *generic])
    original = getattr(_CODE, _ATTENTION_NAME)
    setattr(_CODE, _ATTENTION_NAME, _ATTENTION)
    try:
        yield
    finally:
        setattr(_CODE, _ATTENTION_NAME, original)


def _connect(model: torch.nn.Module, config: Any, drafts: bool) -> layers.Attention:
    """Gives the model's layers what they share, and returns the first."""
    found = [module for module in model.modules() if isinstance(module, layers.Attention)]
    first, shape = found[0], plugins.config(config.model_config.hf_config)
    shape = dataclasses.replace(shape, heads=first.num_heads, scale=first.scale)
    layout = {"latent_format": first.impl.latent_format, "dtype": first.act_dtype, "hadamard": False}
    layout["index_format"] = "fp8_preshuffled" if _VENDOR == "amd" else "fp8"
    device = first.topk_indices_buffer.device
    passes = Passes(shape, layout, device, config.parallel_config.use_ubatching, first.use_shardq)
    for layer in found:
        layer.drafts, layer.impl.passes = drafts, passes
        layer.impl.leads = drafts or layer is first  # a draft step runs one of its layers
    return first


@functools.wraps(_get_output := AsyncOutput.get_output)
def _checked_output(output: Any) -> Any:
    """The host has the step's tokens by now, so it has the step's faults too. No further step may follow."""
    result = _get_output(output)
    plugins.raise_faults()
    return result


AsyncOutput.get_output = _checked_output
