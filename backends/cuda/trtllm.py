"""TensorRT-LLM's sparse attention on Blackwell, through FlashInfer. Each token goes in as a request of its own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...devices.target import Target
from ...errors import UnsupportedError
from ...kernels.launch import blocks, padded
from ...ops import AttendCall, Kernels, Problem
from ..shared import attend as shared
from ..shared import vendor

_PAGES = (64, 32)
_PICK_MULTIPLE = 4
_MOST_TOKENS = 4096  # in one call, which may copy their queries and outputs
_WORKSPACE_BYTES = 128 << 20  # the size that its source calls typical; it does not check the scratch that it takes
_QK_NOPE_DIM = 128  # a required argument that this path ignores


class Adapter(NamedTuple):
    fp8_queries: bool

    def load(self, target: Target) -> Kernels:
        vendor.library("flashinfer")
        decode = vendor.library("flashinfer.mla").trtllm_batch_decode_with_kv_cache_mla
        # Before that argument its semaphores lay in the workspace, which had to be zeroed and kept between calls.
        if "multi_ctas_kv_counter_buffer" not in inspect.signature(decode).parameters:
            raise UnsupportedError("needs FlashInfer 0.6.18 or later")
        run = functools.partial(attend, decode, target.units)
        return {"attend": shared.kernel(run, self.objections, self.fp8_queries)}

    def objections(self, problem: Problem) -> list[str]:
        assert problem.cache is not None
        whole_pages = problem.cache.page_size % min(_PAGES) == 0, f"needs a page_size divisible by {min(_PAGES)}"
        return shared.objections(self.fp8_queries, problem) + vendor.unmet([whole_pages])


BF16, FP8 = Adapter(fp8_queries=False), Adapter(fp8_queries=True)


def attend(decode: Callable[..., Any], units: int, call: AttendCall) -> None:
    page = next(size for size in _PAGES if call.cache.page_size % size == 0)
    pages = shared.rows(call).view(-1, 1, page, shared.NOPE + shared.ROPE)
    heads, width = padded(call.out.shape[1], 8), blocks(call.picks.shape[1], _PICK_MULTIPLE) * _PICK_MULTIPLE
    workspace = call.picks.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
    for which in vendor.chunks(call.limit, _MOST_TOKENS):
        semaphores = call.picks.new_empty(blocks(max((which.stop - which.start) * heads, units), 8) * 8)
        staged = shared.stage(call, which, heads, width, dtype=pages.dtype, compact=True, zeroed=semaphores)
        options = {"backend": "trtllm-gen", "multi_ctas_kv_counter_buffer": semaphores.view(torch.uint8)}
        decode_staged(decode, call, which, staged, kv_cache=pages, workspace_buffer=workspace, **options)


def decode_staged(
    decode: Callable[..., Any], call: AttendCall, which: slice, staged: shared.Staged, **options: Any
) -> None:
    """Calls `trtllm_batch_decode_with_kv_cache_mla`, which FlashInfer's own sm_120 kernel is behind too."""
    out, width = shared.destination(call, which, staged.q.shape[1]), staged.rows.shape[1]
    decode(
        query=staged.q.unsqueeze(1),
        qk_nope_head_dim=_QK_NOPE_DIM,
        kv_lora_rank=shared.NOPE,
        qk_rope_head_dim=shared.ROPE,
        block_tables=staged.rows.unsqueeze(1),
        seq_lens=staged.lengths,
        max_seq_len=width,
        sparse_mla_top_k=width,
        out=out.unsqueeze(1),
        bmm1_scale=call.scale,
        **options,
    )
    shared.deliver(call, which, out, counts=staged.counts)
