"""The self-check of a planner's small kernels: each is given the same inputs as the reference's."""

import torch
from torch import Tensor

from ..cache import MAX_SLOTS
from ..config import Config
from ..contract.derived import STATE_TAIL, Derived, least_ring
from ..contract.tokens import ARRAYS
from ..ops import ExpandCall, Extensions, JoinCall, MaskCall, PlanCall, PoolCall, RankCall, TopkCall
from ..reference.compare import Mismatch

_MODEL = Config(8, 32, 0.0625, topk=64, stride=4, overlap=True, window=5, blocks=16)
_WIDTH = 256
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-6}


def compare(kernels: Extensions, reference: Extensions, planned: PlanCall) -> None:
    """`planned` is a step of chains, whose tokens have been written."""
    expected = _results(reference, planned)
    for name, got in _results(kernels, planned).items():
        tolerance = _TOLERANCES.get(got.dtype, 0)
        if wrong := int((~got.double().isclose(expected[name].double(), tolerance, tolerance)).sum()):
            raise Mismatch(f"{wrong} of {got.numel()} entries of {name} differ from the reference's")


def _results(kernels: Extensions, planned: PlanCall) -> dict[str, Tensor]:
    tokens, generator = planned.tokens, torch.Generator().manual_seed(0)
    count, ring, device = tokens.limits.max_tokens, least_ring(_MODEL, 4), tokens.slots.device

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    keys = Derived.allocate(_MODEL, tokens, False).keys
    assert keys
    kernels.plan(planned, keys)
    found = {f"the keys' {name}": getattr(keys.scored, name) for name in ARRAYS if name != "request_stops"}
    found |= {"the groups' slots": keys.stored.slots, "blocks": torch.cat([keys.blocks.positions, keys.blocks.visible])}

    state = normal(len(tokens.table), ring, 2 * _WIDTH + STATE_TAIL)
    earlier = planned.prefix_lens[:, None].long() - 1 - torch.arange(ring, device=device)
    state[..., 2 * _WIDTH].scatter_(1, earlier % ring, earlier + 1.0)
    values, gates, bias, pooled = (
        normal(count, _WIDTH),
        normal(count, _WIDTH),
        normal(4, _WIDTH),
        normal(count, _WIDTH // 2),
    )
    kernels.pool(
        PoolCall(
            tokens=tokens,
            limit=count,
            ratio=4,
            overlap=True,
            state=state,
            values=values,
            gates=gates,
            bias=bias,
            out=pooled,
        )
    )

    ascending = (normal(count, _MODEL.topk).abs() + 1).int().cumsum(1, dtype=torch.int32)
    picks = ascending.new_zeros(count, 8 + 4 * _MODEL.topk + 5 + 3)
    kernels.expand(
        ExpandCall(tokens=tokens, cache_slots=MAX_SLOTS, scored=ascending, pool=4, initial=8, local=5, out=picks)
    )

    scores = normal(keys.scored.limits.schedule.scratch)
    picking = TopkCall(
        scores=scores,
        lengths=keys.scored.visible,
        out=ascending,
        tokens=keys.scored,
        cache_slots=MAX_SLOTS,
        pass_index=0,
    )
    kernels.mask(
        MaskCall(picking=picking, first=43, within=ascending[:, : _MODEL.blocks], block_size=_MODEL.block_size)
    )
    masked = scores.clone()
    kernels.rank(RankCall(picking=picking, block_size=_MODEL.block_size))

    (out, other), (own, others, lse) = normal(2, count, 8, 512).bfloat16(), normal(3, count, 8)
    kernels.join(
        JoinCall(
            tokens=tokens,
            cache_slots=MAX_SLOTS,
            out=out,
            out_lse=own,
            other=other,
            other_lse=others,
            sink=normal(8),
            lse=lse,
        )
    )
    found |= {"the pooled values": pooled, "the pooling state": state, "the expanded picks": picks}
    return found | {"the masked scores": masked, "the blocks' scores": scores, "the joined output": out, "its lse": lse}
