"""Holds the server to the reference. Expected rows are rebuilt from the tokens, so `store` and `commit` count too."""

import torch
from torch import Tensor

from .. import Cache, accept
from ..reference import compare, formats
from ..reference.compare import ATTENTION_TOLERANCE, SCORE_TOLERANCE, Mismatch
from .model import Drafter
from .server import Attended, Server, Verified

RECENT_ROWS = 256


class Audit:
    """The worst errors of one phase. A check that fails raises `Mismatch`."""

    def __init__(self, server: Server) -> None:
        self.server, self.tokens, self.select_error, self.attend_error = server, 0, 0.0, 0.0

    def prefill(self, chunk: list[tuple[int, int, int]], result: Attended) -> None:
        """The last token of the chunk's first and last requests."""
        stops = torch.tensor([new for _, _, new in chunk]).cumsum(0).tolist()
        for number in {0, len(chunk) - 1}:
            (request, prefix, new), token = chunk[number], stops[number] - 1
            sequence = self.server.history[request, : prefix + new]
            self._token(request, sequence, _positions(sequence), result.picks[token], result.out[token])

    def verify(self, step: int, drafter: Drafter, result: Verified) -> None:
        """Every request's verdict, and a node of two requests: other ones at each step."""
        live = [(request, prefix) for request, prefix in enumerate(result.prefixes.tolist()) if prefix >= 0]
        for number, (request, prefix) in enumerate({live[0], live[step % len(live)]}):
            path = drafter.path_to((-1 - step - number) % drafter.nodes)
            sequence = torch.cat([self.server.history[request, :prefix], result.drafts[request, path]])
            stored_at = _positions(sequence)
            stored_at[prefix:] = prefix + torch.tensor(path)
            token = request * drafter.nodes + path[-1]
            self._token(request, sequence, stored_at, result.picks[token], result.out[token])
        expected = accept(
            result.drafts, result.logits, parents=drafter.parents, max_new=result.budgets, kernels="reference"
        )
        for name, values in expected._asdict().items():
            if not torch.equal(getattr(result, name), values):
                raise Mismatch(f"accept: its {name} are not the reference's at step {step}")

    def cache(self) -> None:
        """Each request's latest rows are those of the tokens that it emitted."""
        server, size = self.server, self.server.cache.page_size
        for request, length in enumerate(server.lengths.tolist()):
            if not length:
                continue
            positions = torch.arange(max(0, length - RECENT_ROWS), length, device=server.cache.device)
            slots = server.table[request, positions // size] * size + positions % size
            rows = self._rebuilt(server.history[request], positions, positions)
            for read in (formats.read_latent, formats.read_index):
                if not torch.equal(read(server.cache, slots), read(rows, _positions(positions))):
                    raise Mismatch(f"cache: request {request}'s rows are not those of its tokens")

    def _token(self, request: int, sequence: Tensor, stored_at: Tensor, picks: Tensor, out: Tensor) -> None:
        """The last token of `sequence`. A tree's nodes are stored at other positions than their own."""
        who, positions = f"request {request} at position {len(sequence) - 1}", _positions(sequence)
        q, index_q, weights = (values[0] for values in self.server.model.queries(sequence[-1:]))
        scores = compare.scores(self._rebuilt(sequence, positions[:0], positions), positions, index_q, weights)
        error = compare.selection_error(scores, stored_at, picks, self.server.attn.config.topk)
        self.select_error = max(self.select_error, compare.require(f"picks of {who}", error, SCORE_TOLERANCE))
        picked = torch.searchsorted(stored_at, picks[picks >= 0].long())
        error = compare.attention_error(self._rebuilt(sequence, picked, picked[:0]), _positions(picked), q, out)
        self.attend_error = max(self.attend_error, compare.require(f"output of {who}", error, ATTENTION_TOLERANCE))
        self.tokens += 1

    def _rebuilt(self, sequence: Tensor, latent_at: Tensor, index_at: Tensor) -> Cache:
        """A cache whose first slots hold the latent rows and the index keys of these positions."""
        like, model = self.server.cache, self.server.model
        config, layout = like.config, like.layout
        assert layout.latent_format and layout.index_format
        pages = -(-max(len(latent_at), len(index_at)) // like.page_size)
        cache = Cache.allocate(
            config, pages, latent_format=layout.latent_format, index_format=layout.index_format, device=like.device
        )
        if len(latent_at):
            rows = model.latent(sequence[latent_at], latent_at)
            formats.write_latent(cache, _positions(rows), *rows.split([config.latent_dim, config.rope_dim], 1))
        if len(index_at):
            formats.write_index(cache, _positions(index_at), model.index_k(sequence[index_at], index_at))
        return cache


def _positions(values: Tensor) -> Tensor:
    return torch.arange(len(values), device=values.device)
