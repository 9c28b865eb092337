"""What may stand between a module's weights and its result: hooks, a replaced `forward`, quantisation."""

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor


def has_own_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    """On the module, on any part of it, or on all modules."""
    registry = torch.nn.modules.module
    everywhere = registry._global_forward_hooks or registry._global_forward_pre_hooks
    return bool(everywhere) or any(map(has_own_hooks, module.modules()))


def forward_name(module: torch.nn.Module) -> str:
    """With a device_map, accelerate's `forward` moves the inputs and then calls `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def forward_function(module: torch.nn.Module) -> Any:
    """The function behind a method or a `partial`."""
    forward = getattr(module, forward_name(module))
    return getattr(forward, "__func__", getattr(forward, "func", forward))


def loaded(module: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """Brings in a module's own parameters if accelerate has offloaded them, as calling it would."""
    if not hasattr(module, "_hf_hook"):
        return contextlib.nullcontext()
    return importlib.import_module("accelerate.utils").align_module_device(module)


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether its `weight` and `bias` are all that it computes with."""
    placement = getattr(module, "_hf_hook", None)
    return (
        forward_function(module) is torch.nn.Linear.forward
        and (placement is None or getattr(placement, "offload", None) is False)
        and not has_hooks(module)
        and not is_quantised(module)
    )


def is_quantised(module: torch.nn.Module) -> bool:
    """torchao's weights are a subclass of Tensor, and other libraries' are bytes or packed integers."""
    return any(
        type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.element_size() == 1 or not tensor.is_floating_point()
        for tensor in tensors(module)
    )


def tensors(module: torch.nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
