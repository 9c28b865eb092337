"""Everything that the plugin replaces in SGLang, all of it or none.

SGLang's own hook registry is not used, because it only logs a hook that fails to apply.
"""

import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import sglang
import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context, get_exec, get_parallel

import portable_nsa as nsa

from .. import plugins
from . import (
    architectures,
    backend,
    dense,
    faults,
    fusions,
    hy4_flash,
    indexer,
    options,
    overlap,
    pooled,
    pools,
    releases,
    signatures,
    units,
    warmup,
)

logger = logging.getLogger("portable_nsa")

_DSA = "sglang.srt.layers.attention.dsa_backend:"
_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer:Indexer."
_POOLED = "sglang.srt.layers.attention.dsa.dsa_indexer_kpool:IndexerKPool."
_MLA = "sglang.srt.models.deepseek_v2:DeepseekV2AttentionMLA."
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner."
_TBO = "sglang.srt.batch_overlap.two_batch_overlap:"


def apply() -> None:
    if pkgutil.resolve_name(_DSA + "DeepseekSparseAttnBackend") is backend.Backend:
        return
    replacements = {
        _DSA + "DeepseekSparseAttnBackend": backend.Backend,
        _DSA + "DeepseekSparseAttnMultiStepBackend": backend.DraftBackends,
        _INDEXER + "forward": indexer.forward,
    }
    wrappers: dict[str, Callable[..., Any]] = {
        _MLA + "_fuse_rope_for_trtllm_mla": _rope_in_the_model,
        **_gfx950_wrappers(),
        _MLA + "_set_mla_kv_buffer": dense.store_latent,
        "sglang.srt.layers.deep_gemm_wrapper:configure_deep_gemm_num_sms": units.limit,
        _RUNNER + "load_model": _load_model,
        _RUNNER + "init_attention_backends": _init_attention_backends,
        _TBO + "split_spec_info": overlap.split_spec_info,
        _TBO + "TboForwardBatchPreparer.prepare_raw": overlap.prepare_halves,
        "sglang.srt.layers.attention.tbo_backend:TboAttnBackend._dispatch_children_from_replay_view": overlap.replay,
        "sglang.srt.mem_cache.memory_pool:ReqToTokenPool.alloc": faults.allocate_rows,
        "sglang.srt.managers.scheduler_components.output_streamer:SchedulerOutputStreamer.stream_output": (
            faults.stream_output
        ),
    }
    if pooled.CLASSES:  # from 1.0.1 on
        replacements |= {
            _INDEXER + "forward_k_only": indexer.store_keys,
            _POOLED + "forward": indexer.forward,
            _POOLED + "forward_k_only": indexer.store_keys,
        }
        wrappers |= {
            "sglang.srt.arg_groups.model_hook:_validate_dsa_tbo_index_sharing": overlap.allow_shared_picks,
            _MLA + "forward_core": overlap.keep_picks,
            _MLA + "op_prepare": overlap.prepare_with_picks,
        }
    places = {path: _locate(path) for path in (*replacements, *wrappers)}
    signatures.check()
    for path, wrapper in wrappers.items():
        replacements[path] = _around(inspect.getattr_static(*places[path]), wrapper)
    for path, replacement in replacements.items():
        setattr(*places[path], replacement)
    pooled.add_defaults()
    # Tells SGLang that picks are positions. Otherwise a decode server turns those that prefill sends it into slots.
    envs.SGLANG_DSA_FUSE_TOPK.set(False)


def take_over_hy4_flash() -> None:
    """Only when it is the model, so that no other launch depends on importing its file."""
    signatures.check(signatures.HY4_FLASH)
    for name, forward in (("FlashIndexPool", hy4_flash.select), ("FlashWindowIndexer", hy4_flash.window)):
        setattr(*_locate(f"{hy4_flash.MODULE}:{name}.forward"), forward)


def _gfx950_wrappers() -> dict[str, Callable[..., Any]]:
    """Elsewhere SGLang need not be asked whether it fuses."""
    pkgutil.resolve_name(_MLA.rstrip("."))  # which imports the kernels
    writers = fusions.row_writers()
    asks: Callable[..., bool] = fusions.fuses_row_write if writers else _rope_in_the_model
    return {_MLA + "_skip_rope_for_dsa_tilelang_fused": asks, **dict.fromkeys(writers, fusions.write_rows)}


def _locate(path: str) -> tuple[Any, str]:
    """The module or class that holds `module:Class.name`, and the name."""
    module, _, dotted = path.partition(":")
    holder, _, name = dotted.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    if not hasattr(owner, name):
        raise nsa.UnsupportedError(f"this SGLang has no {path}")
    return owner, name


def _around(original: Any, wrapper: Callable[..., Any]) -> Any:
    """A function that calls `wrapper(original, ...)`."""
    if isinstance(original, classmethod):
        return classmethod(_around(original.__func__, wrapper))
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _rope_in_the_model(original: Callable[..., bool], attention: Any, *args: Any) -> bool:
    """Some of SGLang's kernels apply RoPE themselves, and the model then leaves it out."""
    return not attention.use_dsa and original(attention, *args)


def _load_model(original: Callable[..., None], runner: Any) -> None:
    """Refuses what is unsupported before the minutes that the weights take."""
    if not runner.is_draft_worker:
        arguments, model = get_context().resolved_server_args_dict(), runner.model_config.hf_config
        options.check(arguments, model)
        if not is_deepseek_dsa(model):
            plugins.refuse([f"SGLang {sglang.__version__} does not run a {model.architectures[0]} on its DSA backend"])
        config = architectures.config(model, get_parallel().attn_tp_size)
        backend.settings(config, pools.expected_layout(model), torch.empty(0, device=runner.device).device)
        if architectures.name_of(model) == architectures.HY4_FLASH:
            take_over_hy4_flash()
        # 0.5.17 reads the setting from either place.
        for graphs in (get_exec().graph.cuda_graph_config, runner.server_args.cuda_graph_config):
            allowed = releases.ran_on_a_gpu() or arguments["cuda_graph_backend_prefill"]
            if hasattr(graphs, "prefill") and not (allowed and graphs.prefill.backend == "breakable"):
                graphs.prefill.backend = "disabled"
    original(runner)


def _init_attention_backends(original: Callable[..., None], runner: Any) -> None:
    original(runner)
    serving = getattr(runner.attn_backend, "primary", runner.attn_backend)  # TBO holds three
    serving = getattr(serving, "full_attn_backend", serving)  # and a model with linear layers two
    if not isinstance(serving, backend.Backend):
        if runner.is_draft_worker:  # a draft model need not have DSA
            return
        raise nsa.UnsupportedError(
            f"portable_nsa was to serve attention, but SGLang built {type(serving).__name__}. "
            "Another plugin may replace the same backend"
        )
    dense.offer(runner, [serving, *getattr(runner.attn_backend, "children", ())])
    providers = warmup.warm(serving, runner.model)
    if get_parallel().tp_rank == 0 and not runner.is_draft_worker:
        facts = [
            f"{serving.attn.config.heads} heads a rank",
            f"{serving.pools.latent_format} latent rows",
            " ".join(f"{operation}={'/'.join(names)}" for operation, names in providers.items()),
            f"prefill graphs {get_exec().graph.cuda_graph_config.prefill.backend}",
            f"sharing {plugins.sharing() if serving.ranks else 'never'}",
        ]
        logger.info(
            "portable_nsa %s serves DSA in SGLang %s: %s", nsa.__version__, sglang.__version__, ", ".join(facts)
        )
