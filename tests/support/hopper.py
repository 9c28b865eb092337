"""An H100 that launches nothing. Importing this needs cuda-bindings."""

import contextlib
from unittest import mock

import torch

import portable_nsa as nsa
from portable_nsa.backends.cuda.common import topk
from portable_nsa.backends.cuda.hopper import passes, score
from portable_nsa.backends.cuda.jit import program as jit
from portable_nsa.devices import target
from portable_nsa.devices.target import Target

H100 = Target("cuda", "sm_90", 132, 227 << 10)
KERNELS = {"plan": "reference"} | dict.fromkeys(("store", "score", "topk", "attend"), "hopper")


@contextlib.contextmanager
def launches():
    """Yields a list of the programs that an H100 would launch. None of them runs."""
    programs = []
    stand_ins = {
        "launch": lambda program, *_, **__: programs.append(program),
        "clusters_at_once": lambda _, device, size: 132 // size,
        "cubin": b"",
        "load": lambda program, device: None,
    }
    with (
        mock.patch.object(target, "CPU", H100),
        mock.patch.object(score, "tensor_map", lambda *facts: repr(facts).encode()),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        mock.patch.multiple(jit.Program, **stand_ins),
    ):
        yield programs


def run_layer(config, requests, new, context, *, table_page=64, tree=False, **formats):
    """Within `launches`."""
    table, prefixes = torch.zeros(requests, context // table_page, dtype=torch.int32), [context - new] * requests
    if tree:
        batch = nsa.Batch.verify(table.long(), prefixes, new, parents=[-1] + [0] * (new - 1), page_size=table_page)
    else:
        batch = nsa.Batch.extend(table, prefixes, [new] * requests, page_size=table_page)
    attn, width = nsa.SparseAttention(config, device="cpu", kernels=KERNELS), 512 + config.rope_dim
    shapes = (config.heads, width), (width,), (config.index_heads, 128), (128,), (config.index_heads,)
    inputs = (torch.empty(requests * new, *shape, dtype=formats.get("dtype", torch.bfloat16)) for shape in shapes)
    attn(attn.plan(batch), nsa.Cache.allocate(config, 1, device="cpu", **formats), *inputs)


def launched(*layer, **options):
    """The programs of one layer."""
    with launches() as programs:
        run_layer(*layer, **options)
    in_passes = [program for program in programs if programs.count(program) > 1]
    return (
        programs
        + [{"score": score.SCORE, "topk": topk.TOPK}[each.name].relayed(each) for each in in_passes]
        + [passes.POST.variant("sm_90")] * bool(in_passes)
    )
