"""`kv_b_proj` as a matrix and a bias, which attention absorbs into the query and the output.

A plain `Linear` has them at hand. Any other module shows them when it is applied to zero and to each unit vector, and
its result on the step's real rows then tells whether they describe it.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from . import modules

_PROBE = 16.0  # about the length of a real row, so that rounding next to a bias costs no more than it does there
_TOLERANCE = 2e-3  # of a row's length, which allows for TF32. A coarser dtype gets two of its own steps
_RIDGE = 1e-6


@dataclasses.dataclass(frozen=True)
class Projection:
    """The first dimension is 1, or the batch's sequences where each may have an adapter of its own."""

    weight: Tensor  # [1 or sequences, outputs, inputs]
    bias: Tensor | None  # [1 or sequences, 1, outputs]
    inverse_gram: Tensor | None = None  # of a quantised module's weight

    def to_latent(self, q_nope: Tensor) -> Tensor:
        """[sequences, new, heads, n] as queries of latent rows. The keys' bias shifts all logits alike, so it drops."""
        return _by_head(q_nope, self.weight.unflatten(1, (q_nope.shape[2], -1))[:, :, : q_nope.shape[3]])

    def to_values(self, out: Tensor, width: int) -> Tensor:
        """Attention's result as each head's `width` values. Its weights sum to one, so the bias passes through."""
        heads = out.shape[2]
        values = _by_head(out, self.weight.unflatten(1, (heads, -1))[:, :, -width:].mT)
        return values if self.bias is None else values + self.bias.unflatten(2, (heads, -1))[..., -width:]

    def fit(self, latent: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that this projection takes to the module's `result`, and for each token whether there is none."""
        latent = latent.to(self.weight.dtype)
        missed = result - self._apply(latent)
        if self.inverse_gram is not None:
            # The module may round its input. Least squares finds the rounded rows, which the cache then holds.
            with torch.autocast(latent.device.type, enabled=False):
                shift = (missed.to(latent.dtype) @ self.weight).float() @ self.inverse_gram
            latent = (latent + shift).to(latent.dtype)
            missed = result - self._apply(latent)
        error, size = (torch.linalg.vector_norm(rows, dim=2, dtype=torch.float32) for rows in (missed, result))
        tolerance = max(_TOLERANCE, 2 * torch.finfo(latent.dtype).eps)
        return latent, ~(error <= tolerance * size) & size.isfinite()

    def _apply(self, latent: Tensor) -> Tensor:
        product = latent @ self.weight.squeeze(0).mT
        return product if self.bias is None else product + self.bias


class Projections:
    """Finds each layer's projection. It keeps a quantised layer's while that has no adapter, hook or new weights."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[object, list[Tensor], Projection]] = {}

    def absorb(
        self, layer: int, module: Any, latent: Tensor, dtype: torch.dtype, may_shift: bool, may_have_bias: bool
    ) -> tuple[Projection, Tensor, Tensor | None]:
        """The projection, and what `Projection.fit` gives for it. A plain `Linear` has no token that misfits.

        Rows that other layers read may not shift. Beside a sink the softmax's weights do not sum to one, and its
        logits cannot shift alike, so a bias misfits every token.
        """
        if modules.is_plain_linear(module) and (may_have_bias or module.bias is None):
            self._kept.pop(layer, None)
            bias = None if module.bias is None else module.bias.to(dtype).view(1, 1, -1)
            return Projection(module.weight.to(dtype).unsqueeze(0), bias), latent, None
        state = _state(module, latent.device, dtype)
        kept = self._kept.pop(layer, None)
        projection = kept[2] if kept and kept[0] == state else _probe(module, latent, dtype)
        if state is not None:
            self._kept[layer] = state, modules.tensors(module), projection  # holding them keeps their ids unique
        fitted = projection if may_shift else dataclasses.replace(projection, inverse_gram=None)
        rows, misfits = fitted.fit(latent, module(latent))
        if not may_have_bias and projection.bias is not None:
            misfits = misfits | projection.bias.any()
        return projection, rows, misfits


def _state(module: Any, device: torch.device, dtype: torch.dtype) -> object:
    """What a projection stays right for, or None if that cannot be told, or the weights are offloaded."""
    if modules.has_hooks(module) or any(True for _ in module.children()) or not modules.is_quantised(module):
        return None
    tensors = modules.tensors(module)
    if any(tensor.is_inference() or tensor.is_meta for tensor in tensors):  # the former count no writes
        return None
    return modules.forward_function(module), device, dtype, [(id(tensor), tensor._version) for tensor in tensors]


def _probe(module: Any, latent: Tensor, dtype: torch.dtype) -> Projection:
    width = latent.shape[2]
    sequences = len(latent) if modules.has_hooks(module) else 1  # PEFT's adapter_names arrive by a hook
    units = _PROBE * torch.eye(width + 1, width, dtype=latent.dtype, device=latent.device)  # the last row is zero
    columns, bias = module(units.repeat(sequences, 1, 1)).split([width, 1], dim=1)
    weight, bias = ((columns - bias) / _PROBE).mT.to(dtype), bias.to(dtype, copy=True)
    return Projection(weight, bias, _inverse_gram(weight) if modules.is_quantised(module) else None)


def _inverse_gram(weight: Tensor) -> Tensor:
    with torch.autocast(weight.device.type, enabled=False):
        gram = weight.float().mT @ weight.float()
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += _RIDGE * diagonal.amax(1, keepdim=True)
        return torch.linalg.inv_ex(gram).inverse


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[sequences, new, heads, n] times [1 or sequences, heads, n, m]."""
    product = x.reshape(len(matrices), -1, *x.shape[2:]).transpose(1, 2) @ matrices
    return product.transpose(1, 2).reshape(*x.shape[:3], -1)
