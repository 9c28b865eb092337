"""The reference provider, which serves every call on every device."""

from collections.abc import Callable
from typing import Any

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
    operations: dict[str, Callable[..., Any]] = {
        "plan": plan,
        "store": store,
        "topk": topk,
        "attend": attend,
        "accept": accept,
        "commit": commit,
    }
    # Inference mode may write any tensor, as a GPU kernel may. Scores go on to other providers, so they stay ordinary.
    kernels = {name: Kernel(torch.inference_mode()(run)) for name, run in operations.items()}
    return kernels | {"score": Kernel(torch.no_grad()(score))}
