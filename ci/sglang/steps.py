"""Steps as SGLang's runners make them: captured in a graph, or split for two-batch overlap."""

from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.batch_overlap import two_batch_overlap as tbo
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from .rank import DEVICE


class Graph:
    """Captures a step as SGLang's runners do: on static buffers that hold padding. A CPU replays by rerunning it."""

    def __init__(self, rank, backend, static):
        self.rank, self.backend, self.static = rank, backend, static
        halves = static.tbo_children
        self.parts = list(zip(backend.children, halves, strict=True)) if halves else [(backend, static)]
        self.inputs = [rank.inputs(len(batch.positions)) for _, batch in self.parts]
        backend.init_cuda_graph_state(static.batch_size, len(static.positions))
        backend.init_forward_metadata_out_graph(static, in_capture=True)
        self.run()
        if DEVICE == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.run()
            self.run = graph.replay

    def run(self):
        self.backend.init_forward_metadata_in_graph(self.static)
        self.results = [self.rank.forward(*part, inputs) for part, inputs in zip(self.parts, self.inputs, strict=True)]

    def load(self, batch):
        """All that the host does before a replay."""
        static = self.static
        for name in ("input_ids", "req_pool_indices", "seq_lens", "out_cache_loc", "positions"):
            getattr(static, name).copy_(getattr(batch, name))
        view = {name: getattr(static, name) for name in ("batch_size", "forward_mode", "req_pool_indices", "seq_lens")}
        self.backend.init_forward_metadata_out_graph(
            SimpleNamespace(**view, spec_info=batch.spec_info, seq_lens_cpu=None)
        )

    def replay(self, batch):
        self.load(batch)
        self.run()
        for (_, part), inputs, result in zip(self.parts, self.inputs, self.results, strict=True):
            self.rank.check(part, inputs, *result)


def padding(rank, mode, requests, width):
    return rank.batch(mode, [0] * requests, [width] * requests, [0] * requests)


def split(backend, batch):
    width = tbo.get_token_num_per_seq(batch.forward_mode, batch.spec_info)
    tokens, lengths = len(batch.positions), batch.extend_seq_lens_cpu
    batch.tbo_split_seq_index = tbo.compute_split_seq_index(batch.forward_mode, tokens, lengths, width)
    with forward_context(ForwardContext(attn_backend=backend)):
        tbo.TboForwardBatchPreparer.prepare(batch)
    return batch


def finish_step():
    """As the scheduler ends a step: it waits for the tokens, and sends them."""
    torch.cuda.synchronize()
    SchedulerOutputStreamer.stream_output(mock.MagicMock(defer_outputs=False), [], False)
