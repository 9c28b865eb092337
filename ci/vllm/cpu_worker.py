"""vLLM's CPU worker, which runs its GPU model runner. Torch stands in for the compiled kernels.

vLLM's Triton kernels, the fused cache writer among them, run in the interpreter.
"""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip  # it must come first

import contextlib
import itertools

import torch
from vllm.model_executor.layers import utils
from vllm.utils import torch_utils
from vllm.v1.worker import ubatching
from vllm.v1.worker.gpu import ubatch_utils

import portable_nsa as nsa
from portable_nsa.kernels import interpreter


class Worker(CPUWorker):
    def compile_or_warm_up_model(self):
        """As on a GPU: a run without metadata, for the memory profile, and one with lengths but no slots."""
        for skip_attn in (True, False):
            self.model_runner._dummy_run(4, skip_attn=skip_attn, is_profile=skip_attn)
        return super().compile_or_warm_up_model()


def _plain_linear(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


def _experts(out, x, w13, w2, w13_bias, w2_bias, weights, ids, *options):
    gate, up = torch.einsum("th,tkih->tki", x, w13[ids]).chunk(2, dim=2)
    out.copy_(torch.einsum("tki,tkhi,tk->th", torch.nn.functional.silu(gate) * up, w2[ids], weights.to(x.dtype)))


def _gather_fp8_rows(cache, out, table, out_starts, requests, starts, *host_cache):
    for request, (first, stop) in enumerate(itertools.pairwise(out_starts.tolist())):
        positions = starts[request] + torch.arange(stop - first)
        codes, scales, rope = cache[table[request, positions // 64], positions % 64].split([512, 16, 128], dim=1)
        latent = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, dim=1)
        out[first:stop] = torch.cat((latent, rope.view(torch.bfloat16)), dim=1)


interpreter.install()  # or casts to bf16 and fp8 are misrounded
utils.dispatch_cpu_unquantized_gemm = _plain_linear
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
torch.ops._C.cpu_fused_moe = _experts
torch.ops._C_cache_ops.cp_gather_and_upconvert_fp8_kv_cache = _gather_fp8_rows
torch.cuda.is_current_stream_capturing = lambda: False

# For dual-batch overlap, whose threads then take turns as they do on a GPU.
ubatch_utils.create_sm_control_context = lambda config: contextlib.nullcontext()
torch.accelerator.set_device_index = lambda index: None
torch.cuda.Stream.__eq__ = lambda self, other: True
torch_utils._StreamPlaceholder = torch.cuda.Stream


def _announced(half, enter=ubatching.UBatchContext.__enter__):
    print(f"half {half.id} starts at token {half.token_offset}", flush=True)
    return enter(half)


def _select(attn, plan, cache, index_q, *arguments, select=nsa.SparseAttention.select, **options):
    if options.get("group") is not None:
        print(f"ranks share {len(index_q)} tokens", flush=True)
    return select(attn, plan, cache, index_q, *arguments, **options)


# So that a test can tell which steps were split, and which were shared.
ubatching.UBatchContext.__enter__, nsa.SparseAttention.select = _announced, _select
