"""How a comparison starts and calls SGLang."""

import socket
from pathlib import Path
from typing import Any

import torch

from . import models
from .workload import CACHED_TOKENS, FORCED, MOST_REQUESTS, WATCHED, K, Odds, Prompts

NAME = "SGLang"
ENVIRONMENT = {"SGLANG_HOST_IP": "127.0.0.1"}
_ARGUMENTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "host": "127.0.0.1",
    "random_seed": 0,
    "log_level": "info",
    "max_running_requests": MOST_REQUESTS,
    "max_total_tokens": CACHED_TOKENS,
    "mem_fraction_static": 0.85,
    # Only the sizes in use, since each takes seconds to capture at this depth.
    "cuda_graph_bs_decode": [1, MOST_REQUESTS],
    "cuda_graph_bs_prefill": [128, K, 2 * K],
}


def launches(cache: str, layers: int, arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    common = {"kv_cache_dtype": {"bf16": "bfloat16", "fp8": "fp8_e4m3"}[cache]} | arguments
    found = {"plugin": common, "stock": common}
    if cache == "fp8" and torch.cuda.get_device_capability() == (9, 0):  # faster for long prompts, but no default
        found["stock-q8"] = common | {"dsa_prefill_backend": "flashmla_sparse_q8"}
    return found


class Engine:
    def __init__(self, model: Path, arguments: dict[str, Any]) -> None:
        from sglang.srt.entrypoints import engine

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        engine.Engine.run_scheduler_process_func = staticmethod(_scheduler)
        self._engine = engine.Engine(**_ARGUMENTS | arguments | {"model_path": str(model), "nccl_port": port})

    def generate(self, prompts: Prompts, tokens: int, sampling: Any = None, **options: Any) -> Any:
        greedy = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens} | (sampling or {})
        return self._engine.generate(input_ids=prompts, sampling_params=greedy, **options)

    def odds(self, prompts: Prompts, steps: int) -> Odds:
        watch = {"return_logprob": True, "token_ids_logprob": [list(WATCHED)] * len(prompts)}
        results = self.generate(prompts, steps, {"logit_bias": {str(FORCED): 20.0}}, **watch)
        requests = (result["meta_info"]["output_token_ids_logprobs"] for result in results[:2])
        return [[[entry[0] for entry in step] for step in request] for request in requests]

    def flush_cache(self) -> None:
        self._engine.flush_cache()

    def close(self) -> None:
        self._engine.shutdown()


def _scheduler(*args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader
    from sglang.srt.models.deepseek_v2 import DeepseekV2DecoderLayer

    models.share_weights(DeepseekV2DecoderLayer, "layer_id")
    loader.initialize_dummy_weights = models.draw_weights
    run_scheduler_process(*args, **kwargs)
