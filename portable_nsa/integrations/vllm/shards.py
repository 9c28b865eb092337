"""Long prefills under tensor parallelism, which vLLM shards by token in place of by head (its ShardQ).

A rank selects and attends for its own tokens with every head, so a picked row is gathered once and not by every rank.
vLLM chooses the steps, deals out the tokens, and exchanges the queries and the outputs.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.ops import shardq


@dataclasses.dataclass
class Shard:
    """This rank's tokens, as runs of neighbours. Each run is planned as a request of its own."""

    exchange: shardq.ShardQMetadata
    decodes: int  # the step's first requests, which stay sharded by head
    rows: Tensor  # each run's request
    offsets: Tensor  # its first token, among the request's new ones
    new_lens: Tensor
    tokens: Tensor  # their places in the step

    @property
    def picks(self) -> slice:
        """Their rows in the buffer of picks, packed after those of the decodes."""
        return slice(self.exchange.num_decode_tokens, self.exchange.num_decode_tokens + len(self.tokens))


def wanted(config: Any, heads: int, latent_format: str) -> bool:
    """Where one of vLLM's own backends would shard. `heads` are a rank's."""
    card, graphs = current_platform.get_device_capability(), config.compilation_config.cudagraph_mode
    return (
        config.attention_config.sparse_mla_shard_q
        and config.parallel_config.tensor_parallel_size > 1
        and not current_platform.is_rocm()
        and (card is None or card.major in (9, 10))
        and (latent_format != "fp8" or heads < 32)
        and (graphs or CUDAGraphMode.NONE).mixed_mode() != CUDAGraphMode.FULL  # the counts differ from step to step
        and not envs.VLLM_BATCH_INVARIANT  # another number of heads gives other bits
    )


def of(step: Any, config: Any, device: torch.device) -> Shard | None:
    """None if vLLM would not shard this step."""
    if (split := shardq.build_shardq_split(step, config)) is None:
        return None
    starts, tokens = step.query_start_loc_cpu.numpy(), split.local_token_ids + split.num_decode_tokens
    rows = np.searchsorted(starts, tokens, side="right") - 1
    firsts = np.flatnonzero(np.r_[True, (np.diff(tokens) != 1) | (np.diff(rows) != 0)])
    runs = rows[firsts], (tokens - starts[rows])[firsts], np.diff(firsts, append=len(tokens))
    counts, decodes = split.num_tokens_per_rank, int(np.searchsorted(starts, split.num_decode_tokens))
    ids, bounds = (async_tensor_h2d(each, device=device) for each in (split.token_ids, np.r_[0, counts.cumsum()]))
    packed = async_tensor_h2d(np.concatenate((*runs, tokens)).astype(np.int32), device=device)
    exchange = shardq.ShardQMetadata(split.num_decode_tokens, counts.tolist(), ids, bounds)
    return Shard(exchange, decodes, *packed.split([*map(len, runs), len(tokens)]))
