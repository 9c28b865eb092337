"""Two plugins of the tests' own. They choose a platform and a vendor's model code, and keep vLLM on loopback.

They also print which steps were dense or sharded by token, which had index queries, and which graphs were replayed.
"""

import functools
import importlib
import os
import socket

import torch

VENDOR = "TEST_VLLM_VENDOR"  # "nvidia" or "amd"


def platform():
    return None if torch.cuda.is_available() else "ci.vllm.cpu_platform.WheelOnCpu"


def register():
    from vllm.model_executor.models import registry
    from vllm.models import deepseek_v32
    from vllm.utils import network_utils

    network_utils._get_open_port = _port_on_loopback
    registry._run_in_subprocess = lambda inspect: inspect()  # there is no GPU to keep untouched
    # As vLLM chooses on that vendor's cards.
    code = f"{deepseek_v32.__name__}.{os.environ[VENDOR]}"
    deepseek_v32.DeepseekV32ForCausalLM = importlib.import_module(f"{code}.model").DeepseekV32ForCausalLM
    deepseek_v32.DeepseekV32MTP = importlib.import_module(f"{code}.mtp").DeepseekV32MTP
    _announce_steps()


@functools.cache
def _announce_steps():
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
    from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl
    from vllm.models.deepseek_v32.common import kernels
    from vllm.v1.attention.ops import shardq
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    def dense(impl, q, latent, rope, cache, step, *rest):
        context = "with" if step.prefill.chunked_context else "without"
        return f"dense step {context} a context, after {step.num_decode_tokens} sparse tokens"

    _announce(MLACommonBaseImpl, "forward_mha", dense)
    _announce(kernels, "fused_q", lambda *given: f"{0 if given[3] is None else len(given[3])} index queries")
    _announce(shardq, "shard_q", lambda q, shard: f"sharded step after {shard.num_decode_tokens} decode tokens")
    _announce(CudaGraphManager, "run_fullgraph", lambda manager, size: f"full graph of {type(manager).__name__}")
    _announce(
        BreakableCUDAGraphWrapper, "_replay", lambda graph, *rest: f"breakable graph of {type(graph.unwrap()).__name__}"
    )


def _announce(owner, name, line):
    method = getattr(owner, name)

    def announced(*args, **kwargs):
        print(line(*args), flush=True)
        return method(*args, **kwargs)

    setattr(owner, name, announced)


def _port_on_loopback(*args, **kwargs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
