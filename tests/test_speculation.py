"""The whole loop of draft, verify, accept and commit, and what trees need of attention and the cache."""

import collections
import functools
import json
import random

import pytest
import torch
from support.stepping import (
    CONFIG,
    at_once,
    captured,
    clone,
    history,
    is_interpreted,
    layer_inputs,
    no_waiting,
    same_bytes,
)

import portable_nsa as nsa
from portable_nsa.cli import main

VOCABULARY, LAYERS, NODES = 512, 2, 4
PROMPTS = [CONFIG.topk + extra for extra in (1, 14, 29)]
LENGTH = max(PROMPTS) + 256
CHAIN = [-1, 0, 1, 2]
TREES = [[-1, 0, 0, 1], [-1, 0, 0, 2], [-1, 0, 1, 1], [-1, 0, 0, 0]]


class Model:
    """Two layers, each of whose outputs picks the next one's inputs by a hash: one wrong bit changes the token."""

    def __init__(self, device, kernels):
        self.attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels, batch_invariant=True)
        tables, self.caches = zip(*(history(3, LENGTH, device, seed=seed) for seed in range(LAYERS)), strict=True)
        self.table, self.inputs = tables[0], layer_inputs(1021, device, seed=9)
        self.logits = torch.randn(1021, VOCABULARY, generator=torch.Generator().manual_seed(0)).to(device)

    def __call__(self, plan, tokens):
        state = (tokens.flatten() * 31 + plan.positions * 7) % 1021
        for cache in self.caches:
            out = self.attn(plan, cache, *(rows[state] for rows in self.inputs))
            state = out.view(torch.int16).sum((1, 2)) % 1021
        return self.logits[state].view(*tokens.shape, VOCABULARY)


def steps_for(kernels):
    return 2 if is_interpreted(kernels) else 50


@functools.cache
def plain_decoding(device, kernels):
    """Each request's first token and all that speculation could reach."""
    model, prefix_lens = Model(device, kernels), torch.tensor(PROMPTS, device=device)
    tokens = [torch.arange(3, device=device)[:, None]]
    batch = nsa.Batch.decode(model.table, prefix_lens)
    plan = model.attn.plan(batch)
    for _ in range(steps_for(kernels) * NODES):
        plan.update(batch)
        tokens.append(model(plan, tokens[-1]).argmax(2))
        prefix_lens += 1
    return torch.cat(tokens, dim=1).tolist()


def draft(rng, truth, emitted, parents):
    """Right on the way to one node, and wrong everywhere else."""
    right, node = set(), rng.choice([0, 1, 2, 3, 3])
    while node > 0:
        right.add(node)
        node = parents[node]
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    ahead = truth[len(emitted) - 1 :]
    return [emitted[-1]] + [(ahead[depths[node]] + node * (node not in right)) % VOCABULARY for node in range(1, NODES)]


def speculate(device, kernels, *, tree, split, fault=None):
    """Each request's tokens, and how many came at once, over all requests and steps."""
    model, truth, rng = Model(device, kernels), plain_decoding(device, kernels), random.Random(5)
    prefix_lens = torch.full((3,), -1, device=device)  # all padding while the graph is made
    drafts, parents = torch.zeros(3, NODES, dtype=torch.int64, device=device), torch.tensor([CHAIN] * 3, device=device)
    batch = nsa.Batch.verify(model.table, prefix_lens, NODES, parents=parents if tree else None)
    parts = batch.split() if split else [batch]

    def verify(part, plan):
        own = slice(part.token_slice.start // NODES, part.token_slice.stop // NODES)
        plan.update(part)
        if fault == "visible sibling":
            plan._tokens.ancestors.fill_(-1)
        result = nsa.accept(drafts[own], model(plan, drafts[own]), plan=plan, kernels=kernels)
        for cache in model.caches[: -1 if fault == "skipped commit" else None]:
            model.attn.commit(plan, cache, result)
        prefix_lens[own] += result.counts
        return result.tokens

    jobs = [functools.partial(verify, part, model.attn.plan(part)) for part in parts]
    step = captured(lambda: torch.cat(at_once(*jobs)), kernels)
    prefix_lens.copy_(torch.tensor(PROMPTS))
    emitted, counts = [tokens[:1] for tokens in truth], []
    for _ in range(steps_for(kernels)):
        shapes = [rng.choice(TREES) if tree else CHAIN for _ in truth]
        parents.copy_(torch.tensor(shapes))
        drafts.copy_(torch.tensor([draft(rng, *request) for request in zip(truth, emitted, shapes, strict=True)]))
        with no_waiting(kernels):
            tokens = step()
        for own, new in zip(emitted, tokens.tolist(), strict=True):
            counts.append(NODES - new.count(-1))
            own += new[: counts[-1]]
    return emitted, counts


def follows(emitted, truth):
    return all(tokens == plain[: len(tokens)] for tokens, plain in zip(emitted, truth, strict=True))


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("tree", [False, True], ids=["chain", "tree"])
def test_greedy_speculation_emits_the_tokens_of_plain_decoding(device, kernels, tree, split):
    if is_interpreted(kernels) and not (tree and split):
        pytest.skip("the interpreter has time for the hardest variant only")
    emitted, counts = speculate(device, kernels, tree=tree, split=split)
    assert follows(emitted, plain_decoding(device, kernels))
    assert set(counts) == ({1, 2, 3} if tree else {1, 2, 3, 4})


@pytest.mark.parametrize("fault", ["skipped commit", "visible sibling"])
def test_the_loop_notices_a_fault(device, kernels, fault):
    if is_interpreted(kernels):
        pytest.skip("too many steps for the interpreter")
    emitted, _ = speculate(device, kernels, tree=True, split=False, fault=fault)
    assert not follows(emitted, plain_decoding(device, kernels))


def ancestry(parents, node):
    return [*ancestry(parents, parents[node]), node] if node >= 0 else []


@pytest.mark.parametrize("prefix", [0, CONFIG.topk - 3, CONFIG.topk + 40])
def test_a_node_selects_among_the_prefix_and_its_ancestors(device, kernels, prefix):
    """All 64 nodes have keys that outscore the prefix's, so any that a node could see would be picked."""
    if is_interpreted(kernels) and prefix != CONFIG.topk - 3:
        pytest.skip("the interpreter has time only for the prefix at which some nodes select and others do not")
    rng = random.Random(0)
    parents = [-1] + [rng.randrange(node) for node in range(1, 64)]
    table, cache = history(1, CONFIG.topk + 128, device)
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    plan = attn.plan(nsa.Batch.verify(table, [prefix], 64, parents=parents))
    _, latent, index_q, index_k, weights = layer_inputs(64, device, seed=2)
    attn.store(plan, cache, latent, 8 * index_k[:1].expand(64, -1))
    picks = attn.select(plan, cache, index_k[:1, None].expand_as(index_q), weights).tolist()
    for node, own in enumerate(picks):
        line = [prefix + ancestor for ancestor in ancestry(parents, node)]
        assert sorted(pick for pick in own if pick >= prefix) == line
        assert len(set(own) - {-1}) == min(CONFIG.topk, prefix + len(line))
        assert plan.positions[node] == prefix + len(line) - 1


@pytest.mark.parametrize(
    "latent_format, index_format, page_size",
    [("fp8", "fp8", 64), ("plain", "plain", 1), ("fp8_raw", "fp8_preshuffled", 16), ("plain", "fp8_preshuffled", 64)],
)
def test_commit_leaves_what_storing_the_path_would(device, kernels, latent_format, index_format, page_size):
    """Paths cross a page boundary, and overwrite rows that they have just read. The last request is padding."""
    parents, paths = [-1, 0, 0, 2, 1, 3, 5, 4], [[0, 2, 3, 5, 6], [0, 1, 4, 7], [0], []]
    prefix_lens, formats = [61, 60, 63, -1], {"latent_format": latent_format, "index_format": index_format}
    table, cache = history(4, 128, device, page_size, **formats)
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    _, latent, _, index_k, _ = layer_inputs(32, device, seed=3)
    plan = attn.plan(nsa.Batch.verify(table, prefix_lens, 8, parents=parents, page_size=page_size))
    attn.store(plan, cache, latent, index_k)

    expected, rows = clone(cache), [8 * request + node for request, path in enumerate(paths) for node in path]
    chains = nsa.Batch.extend(table, prefix_lens, [len(path) for path in paths], page_size=page_size)
    attn.store(attn.plan(chains), expected, latent[rows], index_k[rows])
    assert not same_bytes(cache, expected)

    logits = torch.zeros(4, 8, 16)  # node n is token n, and token 0 is no one's child
    for request, path in enumerate(paths):
        logits[request, path[:-1], path[1:]] = 1
    drafts, logits = torch.arange(8, device=device).expand(4, 8), logits.to(device)
    with no_waiting(kernels):
        result = nsa.accept(drafts, logits, plan=plan, kernels=kernels)
        attn.commit(plan, cache, result)
    assert result.path.tolist() == [path + [-1] * (8 - len(path)) for path in paths]
    assert same_bytes(cache, expected)


@pytest.mark.parametrize("temperature", [0.0, 0.01])
def test_a_captured_step_follows_its_plan_to_fewer_requests(device, kernels, temperature):
    table, cache = history(3, 128, device)
    attn = nsa.SparseAttention(CONFIG, device=device, kernels=kernels)
    plan = attn.plan(nsa.Batch.verify(table, [5, 6, 7], 4, parents=[-1, 0, 0, 2]))
    drafts = torch.tensor([[0, 9, 1, 2]] * 3, device=device)
    logits = torch.eye(16, device=device)[[1, 7, 2, 3]].repeat(3, 1, 1)

    def verify():
        result = nsa.accept(drafts, logits, plan=plan, temperature=temperature, kernels=kernels)
        attn.commit(plan, cache, result)
        return result

    step = captured(verify, kernels)
    assert step().tokens.tolist() == [[1, 2, 3, -1]] * 3
    plan.update(nsa.Batch.verify(table, [20], 4, parents=[-1, 0, 0, 1]))
    expected = clone(cache)
    expected.move(plan.slots[2:3], plan.slots[1:2])
    assert step().tokens.tolist() == [[1, 2, -1, -1], [-1] * 4, [-1] * 4]
    plan.update(nsa.Batch.verify(table, [], 4, parents=[-1, 0, 0, 1]))
    assert step().counts.tolist() == [0, 0, 0]
    assert same_bytes(cache, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", ["", "--tree", "--tbo", "--tree --tbo"])
def test_each_step_of_the_main_job_is_one_graph(monkeypatch, capsys, options):
    calls = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (calls.update([name]), original(*args))[1])

    count(torch.cuda.CUDAGraph, "replay")
    count(nsa.SparseAttention, "commit")
    assert main(["run", "--requests", "9", "--context", "4096", "--kernels", "native", "--json", *options.split()]) == 0
    _, decode, verify = json.loads(capsys.readouterr().out)["phases"]
    assert calls["replay"] == decode["steps"] + verify["steps"] and verify["steps"] > 15
    assert calls["commit"] == 4 * (1 + ("--tbo" in options))  # a warm-up and a capture for each phase, and no more
