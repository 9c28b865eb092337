"""Validates a call of `pool`, and makes its state."""

from typing import Any

import torch
from torch import Tensor

from ..config import Config
from ..contract.derived import STATE_TAIL, least_ring
from ..errors import CapacityError, InputError
from ..inputs import arguments, overlaps
from ..ops import PoolCall
from ..plan import Plan
from . import prepared
from .validation import PLAN_FIELDS, Setting


def new_state(setting: Setting, rows: int, width: int, drafts: int) -> Tensor:
    _check_pools(setting.config)
    rows, width = arguments.size("rows", rows, 1), arguments.size("width", width, 1)
    ring = least_ring(setting.config, arguments.size("num_draft_tokens", drafts, 1))
    return torch.zeros(rows, ring, 2 * width + STATE_TAIL, dtype=torch.float32, device=setting.device)


class Pool:
    def __init__(self, setting: Setting, plan: Plan, state: Tensor, values: Tensor, gates: Tensor, bias: Any) -> None:
        config, device, floats = setting.config, setting.device, arguments.FLOAT_DTYPES
        _check_pools(config)
        _check_plan(setting, plan)
        rows, width = arguments.tensor("values", values, (None, None), floats, device).shape
        if rows < plan._batch.num_tokens:
            raise InputError(f"values: expected a row for each of {plan._batch.num_tokens} tokens, got {rows} rows")
        if not width or width % (1 + config.overlap):
            raise InputError(f"values: expected a width above 0, and with overlap an even one, got {width}")
        arguments.tensor("gates", gates, (rows, width), floats, device)
        if bias is not None:
            bias = arguments.tensor("bias", bias, (config.ratio, width), floats, device).detach().contiguous()
        self._check_state(config, plan, state, width, values=values, gates=gates, bias=bias)
        values, gates = (
            each.detach() if each.stride(1) == 1 else each.detach().contiguous() for each in (values, gates)
        )
        assert plan._kernel.extensions
        self._kernel = plan._kernel.extensions.pool
        self._call = PoolCall(
            tokens=plan._tokens,
            limit=min(rows, plan._tokens.limits.max_tokens),
            ratio=config.ratio,
            overlap=config.overlap,
            state=state,
            values=values,
            gates=gates,
            bias=bias,
            out=values.new_empty(rows, width // (1 + config.overlap)),
        )

    @staticmethod
    def _check_state(config: Config, plan: Plan, state: Tensor, width: int, **inputs: Tensor | None) -> None:
        shape, table = (None, None, 2 * width + STATE_TAIL), plan._tokens.table
        rows, ring, _ = arguments.tensor("state", state, shape, (torch.float32,), plan._device).shape
        if state.stride(2) != 1 or overlaps.with_itself(state):
            raise InputError(f"state: expected contiguous entries that do not overlap, got strides {state.stride()}")
        if rows < max(len(table), 1):
            raise CapacityError(f"state: expected a row for each of the table's {len(table)}, got {rows}")
        drafts = plan._batch._drafts or 1
        if ring < least_ring(config, drafts):
            raise CapacityError(
                f"state: expected a ring of at least {least_ring(config, drafts)} entries, got {ring}. "
                f"Make it with num_draft_tokens={drafts}"
            )
        for name, other in inputs.items():
            if other is not None and overlaps.between(state, other):
                raise InputError(f"state: expected memory of its own, got some that {name} uses")

    def run(self) -> Tensor:
        if self._call.limit:
            self._kernel(self._call)
        else:
            prepared._fill(self._call.out, 0)
        return self._call.out


def _check_plan(setting: Setting, plan: Plan) -> None:
    arguments.instance("plan", plan, Plan)
    plan._check_table_unmoved()
    if plan._device != setting.device:
        raise InputError(f"plan: expected one on {setting.device}, got one on {plan._device}")
    for field in PLAN_FIELDS if plan._problem.config is not setting.config else ():
        if (own := getattr(plan._problem.config, field)) != getattr(setting.config, field):
            raise InputError(f"plan: expected one made for {field}={getattr(setting.config, field)}, got {own}")


def _check_pools(config: Config) -> None:
    if config.ratio == 1:
        raise InputError("config: expected one with a stride or a pool above 1, since otherwise nothing is pooled")
