"""Attention's error and time on fp8 rows whose scales are not powers of two. It needs a GPU.

python -m tools.free_scales [PROVIDER ...]
"""

import sys

import torch

from portable_nsa import Cache
from portable_nsa.bench.data import SharedCaches, WorkloadData
from portable_nsa.bench.stages import Stages
from portable_nsa.bench.timing import time_us
from portable_nsa.bench.workloads import WORKLOADS
from portable_nsa.conformance import oracle, scene
from portable_nsa.conformance.spec import Setup, Step
from portable_nsa.conformance.subject import Subject
from portable_nsa.ops import OPERATIONS

GAINS = (1, 8, 128, 8192)  # on Gaussian queries
ROWS = ("3", "8", "9", "prefill-h64")
STEP = Step([3000] * 16, 4)


def print_errors(provider: str, heads: int, device: torch.device) -> None:
    kernels = dict.fromkeys(OPERATIONS, "reference") | {"attend": provider}
    subject = Subject(device, kernels, torch.Generator(device).manual_seed(0), graph=False)
    data = scene.Scene(subject, Setup(heads=heads, topk=2048, index=None, free_scales=True), STEP)
    q, picks = data.stored(STEP).q, data.random_picks(STEP)
    for gain in GAINS:
        out = data.attn.attend(data.plan(STEP), data.cache, gain * q, picks)
        expected, lse = oracle.attention(data.pool, data.facts(STEP), gain * q, picks, None)
        errors = (out - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        print(f"{provider}, {heads} heads, lse up to {lse.max():.0f}: worst error {errors.max():.2%}")


def print_times(device: torch.device) -> None:
    pool = SharedCaches(device)
    rows = [Stages(WorkloadData(WORKLOADS[name], pool), "native") for name in ROWS]
    own = [attend_us(stages) for stages in rows]
    latent = rows[0].data.cache.latent  # all rows share it
    assert latent is not None
    scales = latent[..., 512:528].view(torch.float32)
    scales *= torch.empty_like(scales).uniform_(0.5, 1)
    for name, stages, before in zip(ROWS, rows, own, strict=True):
        cache = stages.data.cache
        stored = {"page_size": 64, "latent_format": "fp8", "index_format": "fp8", "hadamard": True}
        stages.data.cache = Cache.wrap(cache.config, latent, cache.index, **stored)
        print(f"row {name}: {before:.1f} us with the library's scales, {attend_us(stages):.1f} us with free ones")


def attend_us(stages: Stages) -> float:
    stages.check()
    return time_us(stages.calls("attend"))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and torch sees none")
    device = torch.device("cuda", torch.cuda.current_device())
    for provider in sys.argv[1:] or ["native"]:
        for heads in (8, 64):
            print_errors(provider, heads, device)
    print_times(device)


if __name__ == "__main__":
    main()
