"""The reference provider, which serves every call on every device."""

from collections.abc import Callable

import torch

from ..devices.target import Target
from ..ops import Kernel, Kernels
from .accept import accept
from .attend import attend
from .commit import commit
from .plan import plan
from .score import score
from .store import store
from .topk import topk


def load(target: Target) -> Kernels:
    operations: list[Callable[..., None]] = [plan, store, topk, attend, accept, commit]
    # Inference mode may write any tensor, as a GPU kernel may. Scores go on to other providers, so they stay ordinary.
    kernels = {run.__name__: Kernel(torch.inference_mode()(run)) for run in operations}
    return kernels | {"score": Kernel(torch.no_grad()(score))}
