"""The reference provider, which serves every call on every device."""

from collections.abc import Callable

import torch

from ..devices.target import Target
from ..ops import Extensions, Kernel, Kernels
from . import extensions
from .accept import accept
from .attend import attend
from .commit import commit
from .plan import plan, plan_keys
from .score import score
from .store import store
from .topk import topk


def load(target: Target) -> Kernels:
    operations: list[Callable[..., None]] = [store, topk, attend, accept, commit]
    # Inference mode may write any tensor, as a GPU kernel may. Scores go on to other providers, so they stay ordinary.
    kernels = {run.__name__: Kernel(torch.inference_mode()(run)) for run in operations}
    small: list[Callable[..., None]] = [plan_keys, *(getattr(extensions, name) for name in Extensions._fields[1:])]
    planner = Kernel(torch.inference_mode()(plan), extensions=Extensions(*map(torch.inference_mode(), small)))
    return {"plan": planner, **kernels, "score": Kernel(torch.no_grad()(score))}
