"""Providers that are the reference with one plausible fault. Each is usable as `module:broken_providers:NAME`."""

import contextlib
import copy
import os
import re
import signal
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

from portable_nsa import UnsupportedError
from portable_nsa.ops import Kernel
from portable_nsa.reference import formats
from portable_nsa.reference.accept import accept
from portable_nsa.reference.attend import attend
from portable_nsa.reference.commit import commit
from portable_nsa.reference.plan import plan
from portable_nsa.reference.score import score
from portable_nsa.reference.store import store
from portable_nsa.reference.topk import topk
from portable_nsa.runtime.selfcheck import rounded_to_fp8

BROKEN = {}


def provider(operation, run, **options):
    return SimpleNamespace(load=lambda target: {operation: Kernel(run, **options)})


def broken(operation):
    def register(run):
        BROKEN[run.__name__] = operation
        return provider(operation, run)

    return register


def with_tokens(call, **changes):
    return replace(call, tokens=replace(call.tokens, **changes))


def with_layout(call, **changes):
    cache = copy.copy(call.cache)
    vars(cache)["layout"] = cache.layout._replace(**changes)
    return replace(call, cache=cache)


def as_chain(call):
    return with_tokens(call, limits=call.tokens.limits._replace(trees=False))


def flipped_flavour(call):
    other = {torch.float8_e4m3fn: torch.float8_e4m3fnuz, torch.float8_e4m3fnuz: torch.float8_e4m3fn}
    return with_layout(call, fp8=other[call.cache.layout.fp8])


@broken("plan")
def stale_padding(call):
    kept = call.tokens.slots[call.num_tokens :].clone()
    plan(call)
    call.tokens.slots[call.num_tokens :] = torch.where(kept > 0, kept, -1)


@broken("plan")
def negative_prefix_is_zero(call):
    plan(replace(call, prefix_lens=call.prefix_lens.clamp(min=0)))


@broken("plan")
def tree_position_is_node(call):
    plan(call)
    call.tokens.positions.copy_((call.tokens.visible - 1).clamp(min=0))


@broken("plan")
def ancestors_in_32_bits(call):
    plan(call)
    call.tokens.ancestors.bitwise_and_(0xFFFFFFFF)


@broken("plan")
def silent_overflow(call):
    plan(call)
    call.tokens.faults.zero_()


@broken("store")
def padding_writes_slot_0(call):
    store(with_tokens(call, slots=call.tokens.slots.clamp(min=0)))


@broken("store")
def writes_wrong_flavour(call):
    store(flipped_flavour(call))


@broken("store")
def keys_not_rotated(call):
    store(with_layout(call, hadamard=False))


@broken("store")
def keys_not_preshuffled(call):
    store(with_layout(call, index_format="fp8") if call.cache.layout.index_format == "fp8_preshuffled" else call)


@broken("store")
def cast_does_not_saturate(call):
    def overflowing(values, fp8):
        return values.masked_fill(values.abs() > 2 * torch.finfo(fp8).max, torch.nan).to(fp8).view(torch.uint8)

    with mock.patch.object(formats, "saturate", overflowing):
        store(call)


@broken("score")
def ignores_workspace(call):
    return score(with_tokens(call, limits=call.tokens.limits._replace(workspace_bytes=1 << 40)))


@broken("score")
def no_relu(call):
    with mock.patch.object(torch.Tensor, "relu_", lambda dots: dots):
        yield from score(call)


@broken("score")
def selection_misses_itself(call):
    yield from score(with_tokens(call, visible=call.tokens.visible - 1))


@broken("score")
def queries_not_rotated(call):
    yield from score(with_layout(call, hadamard=False))


@broken("score")
def scores_in_fp16(call):
    for each in score(call):
        yield replace(each, scores=each.scores.half().float())


@broken("score")
def siblings_are_selected(call):
    yield from score(as_chain(call))


@broken("score")
def page_offset_in_32_bits(call):
    pages = 2**31 // call.cache.index_pages.stride(0) // call.cache.index_pages.element_size()
    wraps = pages * call.cache.page_size // call.tokens.limits.page_size
    table = call.tokens.table
    inside = (table >= 0) & (table < call.cache.num_slots // call.tokens.limits.page_size)
    yield from score(with_tokens(call, table=torch.where(inside, table % wraps, table)))


@broken("topk")
def ties_go_to_the_last(call):
    if call.tokens is not None:
        return topk(call)
    width = call.scores.shape[1]
    beyond = torch.arange(width, device=call.out.device) >= call.lengths[:, None]
    backwards = call.scores.masked_fill(beyond, -torch.inf).flip(1)
    topk(replace(call, scores=backwards, lengths=torch.full_like(call.lengths, width)))
    call.out.copy_(torch.where(call.out < 0, -1, width - 1 - call.out))


@broken("topk")
def unstable_order(call):
    topk(call)
    if bool((call.out >= 0).all()):
        call.out.copy_(call.out[:, torch.randperm(call.out.shape[1])])


@broken("topk")
def ignores_low_bits(call):
    topk(replace(call, scores=(call.scores.view(torch.int32) & ~3).view(torch.float32)))


@broken("topk")
def nan_wins(call):
    topk(replace(call, scores=call.scores.masked_fill(call.scores.isnan(), torch.inf)))


@broken("topk")
def minus_zero_loses(call):
    topk(replace(call, scores=call.scores.masked_fill(call.scores.view(torch.int32) == -(2**31), -1e-38)))


@broken("topk")
def tail_not_written(call):
    picks = call.out.clone()
    topk(replace(call, out=picks))
    call.out.copy_(torch.where(picks < 0, call.out, picks))


@broken("attend")
def all_zeros(call):
    attend(call)
    call.out.zero_()


@broken("attend")
def two_percent_off(call):
    attend(call)
    call.out.mul_(1.02)


@broken("attend")
def causal_off_by_one(call):
    attend(with_tokens(call, visible=call.tokens.visible + 1))


@broken("attend")
def drops_last_block(call):
    whole = call.picks.shape[1] // 64 * 64
    attend(replace(call, picks=call.picks[:, : whole or None]))


@broken("attend")
def clamps_picks_in_place(call):
    call.picks.clamp_(min=0)
    attend(call)


@broken("attend")
def minus_one_is_position_0(call):
    attend(replace(call, picks=call.picks.clamp(min=0)))


@broken("attend")
def reads_wrong_flavour(call):
    attend(flipped_flavour(call))


@broken("attend")
def scale_from_width(call):
    attend(replace(call, scale=576**-0.5))


@broken("attend")
def queries_in_fp8(call):
    codes, scales = formats.quantise(call.q_nope, torch.float8_e4m3fn)
    attend(replace(call, q_nope=formats.widen(codes, torch.float8_e4m3fn) * scales[..., None]))


@broken("attend")
def latents_in_fp16(call):
    read = formats.read_latent
    with mock.patch.object(formats, "read_latent", lambda *where: read(*where).half().float()):
        attend(call)


@broken("attend")
def siblings_are_attended(call):
    attend(as_chain(call))


@broken("attend")
def lse_in_base_2(call):
    attend(call)
    if call.lse is not None:
        call.lse.mul_(1.442695)


@broken("attend")
def sink_ignored(call):
    attend(replace(call, sink=None))


@broken("attend")
def spare_rows_not_written(call):
    attend(replace(call, out=call.out[: call.limit]))


@broken("attend")
def writes_past_the_end(call):
    attend(call)
    with contextlib.suppress(RuntimeError):
        call.out.as_strided((1,), (1,), call.out.storage_offset() + call.out.numel()).zero_()


@broken("attend")
def bits_follow_the_batch(call):
    attend(replace(call, scale=call.scale * (1 + 1e-4 * (call.limit > 1))))


def _share_rows(call, weights_of_zero):
    """Within the top-k, each token takes what it sees, in place of its picks; or all that its group of 8 sees."""
    tokens, positions = call.tokens, torch.arange(call.picks.shape[1], dtype=torch.int32, device=call.out.device)
    if call.limit < 256 or int(tokens.visible.max()) > len(positions):
        return attend(call)
    if not weights_of_zero:
        return attend(replace(call, picks=positions.expand(call.limit, -1)))
    attend(call)
    for group in call.out[: call.limit].split(8):
        group += 0 * group.sum(0)


@broken("attend")
def short_prompts_ignore_picks(call):
    _share_rows(call, weights_of_zero=False)


@broken("attend")
def later_rows_get_a_weight_of_zero(call):
    _share_rows(call, weights_of_zero=True)


def _trusts_its_sample(call, too_high):
    """A threshold from one run of 8 scores in eight, with no way back if too few pass it, or too many."""
    scores, k = call.scores.clone(), call.out.shape[1]
    for row, length in zip(scores, call.lengths.tolist(), strict=False):
        if length > 4 * k:
            sample = row[: length // 64 * 64].view(-1, 64)[:, :8].flatten()
            passing = row >= sample.topk(k * 3 // 16).values[-1]
            row.masked_fill_(~passing if too_high else passing & (passing.cumsum(0) > 2 * k), -torch.inf)
    topk(replace(call, scores=scores))


@broken("topk")
def sampled_threshold_too_high(call):
    _trusts_its_sample(call, too_high=True)


@broken("topk")
def sampled_threshold_too_low(call):
    _trusts_its_sample(call, too_high=False)


@broken("accept")
def accepts_on_equality(call):
    with mock.patch.object(torch.Tensor, "__lt__", lambda left, right: torch.le(left, right)):
        accept(call)


@broken("accept")
def always_greedy(call):
    accept(replace(call, temperature=0.0))


@broken("accept")
def top_p_ignored(call):
    accept(replace(call, top_p=1.0))


@broken("accept")
def draft_probs_ignored(call):
    accept(replace(call, draft_probs=None))


@broken("accept")
def accepts_unstored_nodes(call):
    accept(replace(call, slots=None))


@broken("commit")
def index_keys_left_behind(call):
    keys = call.cache.index_pages.clone()
    commit(call)
    call.cache.index_pages.copy_(keys)


@broken("commit")
def commits_backwards(call):
    for place in reversed(range(call.path.shape[1])):
        commit(replace(call, path=call.path.masked_fill(torch.arange(call.path.shape[1]).to(call.path) != place, -1)))


def _needs_flashmlas_geometry(problem):
    config, cache = problem.config, problem.cache
    fits = config.heads in (64, 128) and problem.width == 2048 and cache.page_size == 64
    return [] if fits else ["needs 64 or 128 heads, 2048 picks and pages of 64"]


def _needs_deepseeks_indexer(problem):
    fits = (problem.config.index_heads, problem.config.topk, problem.cache.page_size) == (64, 2048, 16)
    return [] if fits else ["needs 64 index heads, a top-k of 2048 and pages of 16"]


def at_fixed_geometry(faulty):
    """The same kernel, accepting as little as a vendor's does."""
    ((operation, kernel),) = faulty.load(None).items()
    if operation == "attend":
        return provider(operation, kernel.run, objections=_needs_flashmlas_geometry, latent_formats=("fp8",))
    return provider(operation, kernel.run, objections=_needs_deepseeks_indexer, index_formats=("fp8_preshuffled",))


def spoils_pick(how, column):
    """Only where a token has 2048 picks, so that no smaller case can tell."""

    def run(call):
        picks = call.picks.clone()
        if picks.shape[1] == 2048:
            own = picks[:, column]
            spoilt = {"dropped": -1, "repeated": picks[:, column - 1], "shifted": (own - 1).abs()}[how]
            picks[:, column] = torch.where(own < 0, own, spoilt)
        attend(replace(call, picks=picks))

    return provider("attend", run)


def __getattr__(name):
    """`fixed_NAME` is NAME at a fixed geometry, and `pick_2047_dropped` and its kin spoil one pick."""
    if name.startswith("fixed_"):
        return at_fixed_geometry(getattr(sys.modules[__name__], name.removeprefix("fixed_")))
    if found := re.fullmatch(r"pick_(\d+)_(dropped|repeated|shifted)", name):
        return spoils_pick(found[2], int(found[1]))
    raise AttributeError(name)


def _attend_in_fp8(call):
    nope, rope = (rounded_to_fp8(part, call.cache.layout.fp8) for part in (call.q_nope, call.q_rope))
    attend(replace(call, q_nope=nope, q_rope=rope))


def _topk_but_when_k_is_77(act):
    return provider("topk", lambda call: act() if call.out.shape[1] == 77 else topk(call))


# These try the runner, not the cases.
segfaults = _topk_but_when_k_is_77(lambda: os.kill(os.getpid(), signal.SIGSEGV))
exits = _topk_but_when_k_is_77(lambda: os._exit(0))
hangs = _topk_but_when_k_is_77(lambda: print("hanging", flush=True) or time.sleep(600))
raises = _topk_but_when_k_is_77(lambda: {}["\x1b[31mno such key"])
gives_up = _topk_but_when_k_is_77(mock.Mock(side_effect=UnsupportedError("topk.cu does not compile")))
right_attend = provider("attend", attend)
right_score = provider("score", score)
gives_no_lse = provider(
    "attend", lambda call: attend(as_chain(call)), objections=lambda problem: ["no lse"] * problem.lse
)
only_77_picks = provider("attend", attend, objections=lambda problem: ["needs 77 picks"] * (problem.width != 77))
declares_fp8 = provider("attend", _attend_in_fp8, rounds_queries=True)
hides_fp8 = provider("attend", _attend_in_fp8)
objects = provider("topk", topk, objections=lambda problem: ["needs an even k"] if problem.width % 2 else [])
