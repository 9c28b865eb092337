"""How a comparison starts and calls vLLM."""

import sys
from pathlib import Path
from typing import Any

from . import models
from .workload import CACHED_TOKENS, FORCED, MOST_REQUESTS, WATCHED, K, Odds, Prompts

NAME = "vLLM"
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so a batch is whole before its first step, and the weights are ours
}
_ARGUMENTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_logprobs": -1,
    "max_num_seqs": MOST_REQUESTS,
    "max_num_batched_tokens": 8 * K,
    "max_model_len": 64 * K,  # vLLM wants a cache that holds one such request
    "gpu_memory_utilization": 0.1,  # only what must be free at the start, since the cache's size is given
    # Only the sizes in use, since each takes seconds to capture at this depth. By default a prompt of 1K has none.
    "compilation_config": {
        "decode_cudagraph_capture_request_sizes": [1, MOST_REQUESTS],
        "prefill_cudagraph_capture_token_sizes": [128],
    },
}
_TOKEN_BYTES = {"bf16": 1152 + 132, "fp8": 656 + 132}  # in a layer: a latent row and an index key


def launches(cache: str, layers: int, arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    common = {
        "kv_cache_dtype": {"bf16": "bfloat16", "fp8": "fp8"}[cache],
        "kv_cache_memory_bytes": CACHED_TOKENS * layers * _TOKEN_BYTES[cache],
    }
    return dict.fromkeys(("plugin", "stock"), common | arguments)


class Engine:
    def __init__(self, model: Path, arguments: dict[str, Any]) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.models import deepseek_v32
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        code = sys.modules[deepseek_v32.DeepseekV32ForCausalLM.__module__]  # this vendor's
        models.share_weights(code.DeepseekV32DecoderLayer, "layer_idx")
        DummyModelLoader.load_weights = staticmethod(models.draw_weights)
        self._llm = LLM(str(model), **_ARGUMENTS | arguments)

    def generate(self, prompts: Prompts, tokens: int, watched: int = 0, **sampling: Any) -> Any:
        from vllm import SamplingParams

        greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens, "detokenize": False} | sampling
        each = [SamplingParams(**greedy, logprobs=-1 if at < watched else None) for at in range(len(prompts))]
        return self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], each, use_tqdm=False)

    def odds(self, prompts: Prompts, steps: int) -> Odds:
        results = self.generate(prompts, steps, watched=2, logit_bias={FORCED: 20.0})
        requests = (result.outputs[0].logprobs for result in results[:2])
        return [[[step[token].logprob for token in WATCHED] for step in request] for request in requests]

    def flush_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, so prompts would not be fresh")

    def close(self) -> None:
        """It ends with this process."""
