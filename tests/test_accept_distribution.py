"""Sampled speculation emits the target's distribution, at the first token and at later ones."""

import itertools
import math

import pytest
import torch
from support.stepping import CONFIG, is_interpreted

import portable_nsa as nsa

VOCABULARY, LENGTH, DRAWS = 5, 3, 30_000
# The target and the drafter are Markov chains: row t holds the logits that follow token t.
TARGET, DRAFTER = torch.randn(2, VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(4))
DRAFTER = TARGET + 0.7 * DRAFTER
# Temperature, top-k, top-p and min-p, all in one batch.
SETTINGS = [(1.0, 0, 1.0, 0), (0.7, 3, 1.0, 0), (1.5, 0, 0.8, 0), (1.2, 4, 0.85, 0.3), (1.3, 0, 1.0, 0.2)]
SHAPES = {"chain": [-1, 0, 1], "chain with probabilities": [-1, 0, 1], "tree": [-1, 0, 0, 0, 1, 1, 2]}
SIGMAS = 4


def next_token_probabilities(token, temperature, top_k, top_p, min_p):
    weights = {after: math.exp(logit / temperature) for after, logit in enumerate(TARGET[token].tolist())}
    best = sorted(weights, key=weights.get, reverse=True)[: top_k or None]
    needed, kept = top_p * sum(weights[after] for after in best), {}
    for after in best:
        if sum(kept.values()) < needed:
            kept[after] = weights[after]
    kept = {after: weight for after, weight in kept.items() if weight >= min_p * weights[best[0]]}
    return [kept.get(after, 0) / sum(kept.values()) for after in range(VOCABULARY)]


def generate(device, kernels, shape, bias=lambda uniforms: uniforms, seeded=False):
    """[settings, DRAWS, LENGTH]: the tokens that follow token 0, over as many steps as they take."""
    generator, parents = torch.Generator().manual_seed(0), SHAPES[shape]
    settings = (torch.tensor(each).repeat_interleave(DRAWS) for each in zip(*SETTINGS, strict=True))
    temperature, top_k, top_p, min_p = settings
    requests, tree = len(temperature), parents if shape == "tree" else None
    tokens, lengths = torch.zeros(requests, 1 + LENGTH + len(parents), dtype=torch.int64), torch.ones_like(top_k)
    while lengths.min() <= LENGTH:
        drafts = tokens.gather(1, lengths[:, None] - 1).repeat(1, len(parents))
        for node, parent in enumerate(parents[1:], 1):
            drafts[:, node] = DRAFTER[drafts[:, parent]].softmax(1).multinomial(1, generator=generator).squeeze(1)
        coins = {"parents": tree, "uniforms": bias(torch.rand(drafts.shape, generator=generator))}
        if seeded:  # consecutive seeds at equal positions, which a weak hash would correlate
            table = torch.zeros(1, 1, dtype=torch.int32, device=device)
            batch = nsa.Batch.verify(table, lengths, len(parents), parents=tree, rows=torch.zeros_like(lengths))
            coins = {"plan": nsa.SparseAttention(CONFIG, device=device).plan(batch), "seeds": torch.arange(requests)}
        result = nsa.accept(
            drafts,
            TARGET[drafts].to(device),
            draft_probs=DRAFTER[drafts[:, :-1]].softmax(2).to(device) if "probabilities" in shape else None,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            max_new=LENGTH + 1 - lengths,
            kernels=kernels,
            **coins,
        )
        tokens.scatter_(1, lengths[:, None] + torch.arange(len(parents)), result.tokens.cpu())
        lengths += result.counts.cpu()
    return tokens[:, 1 : LENGTH + 1].view(len(SETTINGS), DRAWS, LENGTH)


def surprise(tokens, setting):
    """Pearson's statistic for whole sequences, in standard deviations (Wilson and Hilferty). Rare ones are pooled."""
    table = [next_token_probabilities(token, *setting) for token in range(VOCABULARY)]
    sequences = list(itertools.product(range(VOCABULARY), repeat=tokens.shape[1]))
    expected = DRAWS * torch.tensor([math.prod(table[a][b] for a, b in itertools.pairwise((0, *s))) for s in sequences])
    seen = (tokens[:, None] == torch.tensor(sequences)).all(2).sum(0)
    if seen[expected == 0].any() or seen.sum() != DRAWS:
        return math.inf
    rare = expected < 10
    seen, expected = (torch.cat([counts[~rare], counts[rare].sum(0, keepdim=True)]) for counts in (seen, expected))
    statistic, freedom = ((seen - expected) ** 2 / expected).nansum(), int((expected > 0).sum()) - 1
    return float(((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom)))


def surprises(tokens, length):
    return [surprise(own[:, :length], setting) for own, setting in zip(tokens, SETTINGS, strict=True)]


@pytest.fixture(params=["reference", "portable"])
def kernels(request):
    if is_interpreted(request.param):
        pytest.skip("too many draws for the interpreter, which test_accept.py holds to the reference draw by draw")
    return request.param


@pytest.mark.parametrize("seeded", [False, True], ids=["uniforms", "seeds"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_output_has_the_targets_distribution(device, kernels, shape, seeded):
    tokens = generate(device, kernels, shape, seeded=seeded)
    for length in range(1, LENGTH + 1):
        assert max(surprises(tokens, length)) < SIGMAS


@pytest.mark.parametrize("shape", SHAPES)
def test_slightly_eager_acceptance_is_noticed(device, kernels, shape):
    tokens = generate(device, kernels, shape, lambda uniforms: torch.cat([uniforms[:, :1], 0.85 * uniforms[:, 1:]], 1))
    assert max(surprises(tokens, 1)) > SIGMAS


def test_a_bias_in_later_tokens_alone_is_noticed(device, kernels):
    tokens = generate(device, kernels, "chain", lambda uniforms: uniforms * torch.tensor([1, 1, 0.7]))
    assert max(surprises(tokens, 1)) < SIGMAS < min(surprises(tokens, LENGTH))
