"""Attends to the picked rows: `softmax(scale * q . latent)` over their latent values, in fp32."""

import torch

from ..ops import AttendCall
from . import formats
from .visibility import live, locate, sees

_MOST_PICKS = 1 << 16  # rows decoded at once


def attend(call: AttendCall) -> None:
    step = max(1, _MOST_PICKS // call.picks.shape[1])
    with torch.autocast(call.out.device.type, enabled=False):
        for first in range(0, call.limit, step):
            _attend_tokens(call, slice(first, min(first + step, call.limit)))
    call.out[call.limit :] = 0
    if call.lse is not None:
        call.lse[call.limit :] = -torch.inf


def _attend_tokens(call: AttendCall, which: slice) -> None:
    tokens, picks, cache_slots = call.tokens, call.picks[which], call.cache.num_slots
    wanted = sees(tokens, which, picks) & live(tokens, which, cache_slots).unsqueeze(1)
    slots = locate(tokens, tokens.rows[which, None], picks, wanted, cache_slots)
    stored = slots >= 0
    distinct, places = slots[stored].unique(return_inverse=True)
    latents = formats.read_latent(call.cache, distinct)
    gathered = latents.new_empty((picks.shape[1], latents.shape[1]))
    # One product for each token, so that its bits cannot depend on its neighbours.
    for token, own in zip(range(which.start, which.stop), places.split(stored.sum(1).tolist()), strict=True):
        rows = torch.index_select(latents, 0, own, out=gathered[: len(own)])
        q = torch.cat([call.q_nope[token], call.q_rope[token]], dim=1).float()
        logits = q @ rows.T * call.scale
        lse = logits.logsumexp(1)
        values = logits.softmax(1) @ rows[:, : call.out.shape[2]]
        if call.sink is not None and len(own):
            values *= torch.sigmoid(lse - call.sink).unsqueeze(1)
        call.out[token] = formats.narrowed(values, call.out.dtype)
        if call.lse is not None:
            call.lse[token] = lse
