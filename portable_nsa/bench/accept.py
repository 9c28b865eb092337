"""Times `accept` beside `torch.argmax`, and beside a softmax followed by FlashInfer's chain sampler."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reference.accept import distribution
from ..reference.compare import Mismatch
from ..runtime import dispatch
from ..speculation import Accepted, accept
from .peers import first_line, load
from .report import Row
from .timing import time_us

VOCABULARY, NODES, REQUESTS = 154_880, 4, (1, 32, 128)
CPU_VOCABULARY, CPU_REQUESTS = 1024, (2,)
DRAFT_PROBABILITY = 0.7
CDF_TOLERANCE = 1e-5  # fp32 sums, and the one token by which they can move a top-p cut-off in a flat distribution
_COLUMNS = "{:<24}{:>9}{:>12}{:>11}{:>9}{:>10}  {}"


class Mode(NamedTuple):
    name: str
    temperature: float
    top_p: float | None = None
    with_probs: bool = False


MODES = (
    Mode("greedy", 0.0),
    Mode("sampled", 1.0),
    Mode("sampled, draft_probs", 1.0, with_probs=True),
    Mode("top-p 0.9", 1.0, 0.9),
    Mode("top-p 0.9, draft_probs", 1.0, 0.9, with_probs=True),
)


class AcceptWorkload(NamedTuple):
    drafts: Tensor
    logits: Tensor
    draft_probs: Tensor
    uniforms: Tensor

    @classmethod
    def make(cls, requests: int, vocabulary: int, device: torch.device) -> "AcceptWorkload":
        """Gaussian fp32 logits in which one token stands out, which most drafts guess.

        The rest is flat, so top-p keeps tens of thousands of tokens: the hard case for finding its cut-off.
        """
        random: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(requests), "device": device}
        logits = torch.randn(requests, NODES, vocabulary, **random)
        likely, other = torch.randint(vocabulary, (2, requests, NODES), **random)
        odds = DRAFT_PROBABILITY / (1 - DRAFT_PROBABILITY)
        logits.scatter_(2, likely[..., None], logits.logsumexp(2, keepdim=True) + math.log(odds))
        drafts = torch.where(torch.rand(requests, NODES, **random) < 0.9, likely.roll(1, 1), other)
        probs = torch.zeros_like(logits[:, 1:]).scatter_(2, drafts[:, 1:, None], 1.0)
        return cls(drafts.int(), logits, probs, torch.rand(requests, NODES, **random))


def measure(device: torch.device, kernels: dispatch.Choice = "auto", peers: bool = True) -> list[Row]:
    """A row for each size and mode, checked before it is timed. A CPU runs one small size."""
    on_gpu = device.type == "cuda"
    flashinfer = load(["flashinfer"])[0].get("flashinfer") if peers and on_gpu else None
    vocabulary, rows = VOCABULARY if on_gpu else CPU_VOCABULARY, []
    for requests in REQUESTS if on_gpu else CPU_REQUESTS:
        step = AcceptWorkload.make(requests, vocabulary, device)
        for mode in MODES:
            options: dict[str, Any] = {"temperature": mode.temperature, "top_p": mode.top_p}
            options["draft_probs"] = step.draft_probs if mode.with_probs else None
            run = functools.partial(accept, step.drafts, step.logits, kernels=kernels, **options)
            result = run(uniforms=step.uniforms)
            check(result, step.drafts, step.logits, step.uniforms, **options)
            row = {"mode": mode.name, "requests": requests, "nodes": NODES, "vocabulary": vocabulary}
            row |= {"tokens_per_request": float(result.counts.float().mean()), "us": time_us([run], device)}
            rows.append(row | _fastest_peer(step, mode, flashinfer))
        if on_gpu:
            torch.cuda.empty_cache()  # each graph had a memory pool of its own
    return rows


def table(rows: list[Row]) -> str:
    lines = [_COLUMNS.format("accept", "requests", "vocabulary", "accept us", "peer us", "speed-up", "peer")]
    for row in rows:
        peer = ("-", "-") if row["peer_us"] is None else (f"{row['peer_us']:.1f}", f"{row['peer_us'] / row['us']:.2f}")
        notes = [row["peer"] or "none", *(f"{name} failed: {why}" for name, why in row["failures"].items())]
        sizes = row["requests"], row["vocabulary"]
        lines.append(_COLUMNS.format(row["mode"], *sizes, f"{row['us']:.1f}", *peer, "; ".join(notes)))
    return "\n".join(lines)


def check(result: Accepted, drafts: Tensor, logits: Tensor, uniforms: Tensor, **options: Any) -> None:
    """Requires the reference's verdict, except that the last token's uniform may be off by CDF_TOLERANCE."""
    ends = []
    for shift in (-CDF_TOLERANCE, CDF_TOLERANCE):
        shifted = torch.cat([(uniforms[:, :1] + shift).clamp(0, 1), uniforms[:, 1:]], dim=1)
        ends.append(accept(drafts, logits, uniforms=shifted, kernels="reference", **options))
    low, high = ends
    right = (result.path == low.path) & (low.tokens <= result.tokens) & (result.tokens <= high.tokens)
    if len(wrong := (~right.all(1) | (result.counts != low.counts)).nonzero()):
        request = int(wrong[0])
        got, least, most = (verdict.tokens[request].tolist() for verdict in (result, low, high))
        raise Mismatch(f"accept: request {request} got {got}, but the reference gives {least} to {most}")


def _fastest_peer(step: AcceptWorkload, mode: Mode, flashinfer: ModuleType | None) -> Row:
    times, failures = {}, {}
    if not mode.temperature:
        times["torch.argmax"] = time_us([lambda: step.logits.argmax(-1)], step.logits.device)
    elif flashinfer is not None:
        softmaxes: dict[str, Callable[[Tensor], Tensor]] = {
            "torch.softmax": functools.partial(torch.softmax, dim=-1),
            "FlashInfer's softmax": flashinfer.sampling.softmax,
        }
        sampling, drafts = flashinfer.sampling, step.drafts[:, 1:].contiguous()

        def chain(softmax: Callable[[Tensor], Tensor]) -> Any:
            probs = softmax(step.logits.flatten(0, 1))
            if mode.top_p is not None:
                probs = sampling.top_p_renorm_probs(probs, mode.top_p)
            probs = probs.view_as(step.logits)
            return sampling.chain_speculative_sampling(step.draft_probs, drafts, probs, seed=1, offset=0)[0]

        for name, softmax in softmaxes.items():
            run = functools.partial(chain, softmax)
            try:
                _check_chain(run(), step, mode)
                times[f"{name} + FlashInfer's chain sampler"] = time_us([run], step.logits.device)
            except Exception as error:  # a peer can fail to build or to run in many ways, and each is reported
                failures[name] = first_line(error)
    fastest = min(times, key=times.__getitem__, default=None)
    return {"peer": fastest, "peer_us": None if fastest is None else times[fastest], "failures": failures}


def _check_chain(tokens: Tensor, step: AcceptWorkload, mode: Mode) -> None:
    """The peer draws its own uniforms, so this only requires drafts and then one token, all possible for the target."""
    emitted = tokens >= 0
    follows_drafts = (tokens[:, :-1] == step.drafts[:, 1:]) | ~emitted[:, 1:]
    share = min(1.0, (mode.top_p or 1.0) + 1e-3)
    settings = (step.logits.new_full((len(tokens),), value) for value in (mode.temperature, 0, share))
    temperature, top_k, top_p = settings
    for node in range(NODES):
        target = distribution(step.logits[:, node], temperature, top_k.long(), top_p)
        possible = target.gather(1, tokens[:, node, None].clamp(min=0).long()).squeeze(1) > 0
        if not bool(emitted[:, 0].all() & follows_drafts.all() & (possible | ~emitted[:, node]).all()):
            raise Mismatch("its tokens are not a verdict on these drafts")
