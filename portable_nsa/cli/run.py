"""`portable-nsa run`: the main job."""

import argparse
import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import Cache, Config, SparseAttention, table_width
from ..batch import MAX_TREE_NODES
from ..config import _EXTENDED_PRESETS, _PRESETS
from ..contract.formats import INDEX_FORMATS, LATENT_FORMATS
from ..demo import phases
from ..demo.extended import ExtendedServer
from ..demo.model import Drafter
from ..demo.server import Server
from ..devices.target import current
from ..errors import InputError, UnsupportedError
from ..inputs import arguments, pretrained
from ..reference.compare import ATTENTION_TOLERANCE, SCORE_TOLERANCE, Mismatch
from . import common

FORMAT, VERSION = "portable-nsa-run", 1
_MAX_CONTEXT, _MAX_REQUESTS = 1 << 20, 1 << 14
_PAGE_ROWS, _MAX_PAGE_SIZE = 64, 256
_MODELS = (*_PRESETS, *_EXTENDED_PRESETS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="glm-5", help=f"{', '.join(_MODELS)}, a checkpoint folder or a config.json (default: glm-5)")
    add("--tp", type=int, metavar="N", help="run one of N tensor-parallel ranks (default: 8, if it divides the heads)")
    add("--requests", type=int, metavar="N", help="requests in the batch (default: 32 on a GPU, 3 on a CPU)")
    add(
        "--context", type=int, metavar="N", help="the context limit (default: 32768 on a GPU, the picks + 256 on a CPU)"
    )
    add("--new-tokens", type=int, metavar="N", help="each request's budget (default: 64 on a GPU, 24 on a CPU)")
    add("--drafts", type=int, default=4, metavar="N", help="tokens verified at once, root included (default: 4)")
    add("--tree", action="store_true", help="draft a binary tree instead of a chain")
    add("--tbo", action="store_true", help="run each step as two halves, on two streams of a GPU")
    add("--latent-format", choices=LATENT_FORMATS, default="fp8", help="(default: fp8)")
    add("--index-format", choices=INDEX_FORMATS, default="fp8", help="(default: fp8)")
    common.add_device(parser)
    add("--kernels", default="auto", metavar="K", help=f"{common.KERNELS_HELP} (default: auto)")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    device, kernels = arguments.resolve_device(args.device), common.kernel_choice(args.kernels)
    config, job = _settle(args, on_gpu=device.type == "cuda")
    prompts = _prompts(job["requests"], job["context"], job["new_tokens"])
    limits = [min(prompt + job["new_tokens"], job["context"]) for prompt in prompts]
    job.update(prompts=prompts, stopped_by_context=sum(limit == job["context"] for limit in limits))
    environment = common.environment(device)
    report = {"format": FORMAT, "version": VERSION, "environment": environment, "job": job}
    report.update(config=dataclasses.asdict(config))
    say = (lambda text: None) if args.json else (lambda text: print(text, flush=True))
    done, mismatch = [], None
    with current(device), torch.no_grad():
        attn = SparseAttention(config, device=device, kernels=kernels)
        cache, table = _allocate(config, limits, job, device)
        served = attn, cache, table, prompts, torch.tensor(limits, device=device), kernels, args.tbo
        server = ExtendedServer(*served, args.drafts) if config._extensions() else Server(*served)
        say(f"{common.headline(environment)}\n{_describe_job(config, job)}\n")
        chunk_size = 8192 if device.type == "cuda" else 1024
        try:
            for phase in phases.serve(server, chunk_size, Drafter(args.drafts, args.tree, device)):
                done.append(phase)
                say(_describe_phase(phase))
        except Mismatch as error:
            mismatch = str(error)
    ending = f"{job['requests']} requests finished, {job['stopped_by_context']} at the context limit"
    allowed = f"Allowed errors: select {SCORE_TOLERANCE:.0e}, attend {ATTENTION_TOLERANCE:.0e}"
    say(f"\nFAILED: {mismatch}" if mismatch else f"\nPASSED: {ending}. {allowed}")
    if args.json:
        print(json.dumps({**report, "phases": done, "passed": not mismatch, "mismatch": mismatch}, indent=1))
    return 1 if mismatch else 0


def _settle(args: argparse.Namespace, on_gpu: bool) -> tuple[Config, dict[str, Any]]:
    """The geometry, and the options with the device's defaults filled in."""

    def option(name: str, default: int, low: int, high: int | None = None) -> int:
        value = getattr(args, name)
        return arguments.integer(f"--{name.replace('_', '-')}", default if value is None else value, low, high)

    whole = _whole_model(args.model)
    if args.tree and (rules := whole._extensions()):
        raise UnsupportedError(f"--tree: a model with {', '.join(rules)} verifies only chains")
    tp = option("tp", math.gcd(8, whole.heads), 1)
    return whole._shard(tp), {
        "model": args.model,
        "tp": tp,
        "requests": option("requests", 32 if on_gpu else 3, 1, _MAX_REQUESTS),
        "context": option("context", 32768 if on_gpu else whole.max_picks * whole.stride + 256, 2, _MAX_CONTEXT),
        "new_tokens": option("new_tokens", 64 if on_gpu else 24, 1),
        "drafts": option("drafts", 4, 1, MAX_TREE_NODES),
        **{name: getattr(args, name) for name in ("tree", "tbo", "latent_format", "index_format", "kernels")},
    }


def _whole_model(name: str) -> Config:
    if name.lower() in _MODELS:
        return Config.preset(name.lower())
    if not name or not os.path.lexists(os.path.expanduser(name)):
        raise InputError(
            f"--model: expected {', '.join(_PRESETS)}, or the path of a checkpoint, got {name!r}. "
            f"The presets with pooling or a window are {', '.join(_EXTENDED_PRESETS)}"
        )
    if not pretrained.needs_layers(Path(name)):
        return Config.from_pretrained(Path(name))
    selecting = [layer.config for layer in Config.layers(Path(name)) if layer.config and layer.keys is not None]
    if not selecting:
        raise InputError(f"--model: expected a checkpoint with a layer that selects, got {name!r}")
    return selecting[-1]


def _prompts(requests: int, context: int, budget: int) -> list[int]:
    """Ragged lengths. Every eighth request starts so near the context limit that it ends there."""
    near = [context - max(1, (budget - request // 8) * 2 // 3) for request in range(requests)]
    spread = [(context - budget) * (requests - request) // requests for request in range(requests)]
    return [max(1, (spread if request % 8 else near)[request]) for request in range(requests)]


def _allocate(config: Config, limits: list[int], job: dict[str, Any], device: torch.device) -> tuple[Cache, Tensor]:
    """A cache with just the pages that the requests can reach, and a table that scatters them."""
    size = min(_PAGE_ROWS, _MAX_PAGE_SIZE // config.ratio) * config.ratio
    widths = [table_width(limit, num_draft_tokens=job["drafts"], page_size=size) for limit in limits]
    formats = {"latent_format": job["latent_format"], "index_format": job["index_format"], "page_size": size}
    page_bytes = sum(
        Cache.page_bytes(each, **formats) for each in [config, *([config.sliding] if config.window else [])]
    )
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[0]
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (needed := sum(widths) * page_bytes) > memory:
        raise InputError(
            f"--requests, --context: the cache needs {needed / 2**30:.1f} GiB, but {device} has {memory / 2**30:.1f}"
        )
    pages = torch.randperm(sum(widths), dtype=torch.int32, generator=torch.Generator().manual_seed(2))
    width = table_width(job["context"], num_draft_tokens=job["drafts"], page_size=size)
    table = torch.full((len(limits), width), -1, dtype=torch.int32)
    for row, own in zip(table, pages.split(widths), strict=True):
        row[: len(own)] = own
    return Cache.allocate(config, sum(widths), device=device, **formats), table.to(device)


def _describe_job(config: Config, job: dict[str, Any]) -> str:
    drafts = f"{'trees' if job['tree'] else 'chains'} of {job['drafts']}{', in two halves' if job['tbo'] else ''}"
    return (
        f"{job['model']}, TP {job['tp']}: {config.heads} heads, {config.index_heads} index heads, top-k {config.topk}"
        f"{''.join(f', {rule}' for rule in config._extensions())}\n"
        f"{job['requests']} requests with prompts of {min(job['prompts'])} to {max(job['prompts'])} tokens, "
        f"a context limit of {job['context']}, {drafts}"
    )


def _describe_phase(phase: phases.Phase) -> str:
    if not phase["steps"]:
        return f"{phase['name']:<8} no request needed it"
    rate = f", {phase['tokens_per_step']:.2f} tokens per step and request" if phase["tokens_per_step"] else ""
    providers: dict[str, list[str]] = {}
    for operation, provider in phase["kernels"].items():
        providers.setdefault(provider, []).append(operation)
    return (
        f"{phase['name']:<8} {phase['tokens']} tokens in {phase['steps']} steps{rate}\n"
        f"  time     {phase['seconds']:.3f} s, median step {phase['median_step_ms']:.3f} ms"
        f"{' by graph replay' if phase['graph'] else ''}\n"
        f"  error    select {phase['select_error']:.1e}, attend {phase['attend_error']:.1e} "
        f"(worst of {phase['checked_tokens']} tokens)\n"
        f"  kernels  {'; '.join(f'{name}: ' + ', '.join(operations) for name, operations in providers.items())}"
    )
