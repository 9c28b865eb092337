"""A stand-in for the model around attention: random projections, a toy language, and a drafter for it."""

import torch
from torch import Tensor

from ..config import Config

VOCABULARY = 32749  # a prime, so that the successor rules visit every token
_ROWS = 251  # distinct embeddings
_DIGIT = 1031  # a position is embedded as two digits of this base
_MULTIPLIER, _OFFSETS = 7919, (1, 101, 10007)
_BIASES = (1.2, 0.3, 0.0)  # make the first successor the target's choice about two times in three


class Model:
    """A layer's inputs follow from each token and its position, so a check can rebuild any request's cache.

    A token has three possible successors, and attention's output decides between them.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def randn(*shape: int) -> Tensor:
            return torch.randn(shape, device=device, generator=generator)

        row = config.latent_dim + config.rope_dim
        self._q = (randn(_ROWS, config.heads, row) * 2 / (config.scale * row**0.5)).bfloat16()
        self._index_q = randn(_ROWS, config.index_heads, config.index_dim).bfloat16()
        self._weights = randn(_ROWS, config.index_heads)
        self._latent, self._index_k = (randn(3, _DIGIT, width) / 3**0.5 for width in (row, config.index_dim))
        self._readout = randn(len(_OFFSETS), config.latent_dim)
        self._offsets, self._biases = torch.tensor(_OFFSETS, device=device), torch.tensor(_BIASES, device=device)

    def queries(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`q`, `index_q` and `index_weights`."""
        rows = tokens % _ROWS
        return self._q[rows], self._index_q[rows], self._weights[rows]

    def latent(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return _embed(self._latent, tokens, positions)

    def index_k(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return _embed(self._index_k, tokens, positions)

    def logits(self, tokens: Tensor, out: Tensor) -> Tensor:
        votes = (torch.nn.functional.normalize(out[:, :1].float(), dim=2) * self._readout).sum(2) + self._biases
        successors = (tokens[:, None] * _MULTIPLIER + self._offsets) % VOCABULARY
        return votes.new_full((len(tokens), VOCABULARY), -torch.inf).scatter_(1, successors, votes)


class Drafter:
    """Guesses the likeliest successor along a chain, or the likeliest two at each node of a binary tree."""

    def __init__(self, nodes: int, tree: bool, device: torch.device) -> None:
        self.nodes, self.tree = nodes, tree
        self.parents = [(node - 1) // 2 if tree else node - 1 for node in range(nodes)]
        # Successor rules are affine, so each node is an affine function of the root.
        rules = [(1, 0)]
        for node in range(1, nodes):
            times, plus = rules[self.parents[node]]
            offset = _OFFSETS[(node - 1) % 2 if tree else 0]
            rules.append((times * _MULTIPLIER % VOCABULARY, (plus * _MULTIPLIER + offset) % VOCABULARY))
        self._times, self._plus = torch.tensor(rules, device=device).unbind(1)

    def draft(self, roots: Tensor) -> Tensor:
        return (roots[:, None] * self._times + self._plus) % VOCABULARY

    def path_to(self, node: int) -> list[int]:
        return [*self.path_to(self.parents[node]), node] if node >= 0 else []


def _embed(tables: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
    return (tables[0, tokens % _DIGIT] + tables[1, positions % _DIGIT] + tables[2, positions // _DIGIT]).bfloat16()
