"""The job for models that pool, force picks, or have a window or candidate blocks: their layer, and its audit.

In each channel one token of a span has by far the largest gate. So a pooled value is exactly one of the inputs, and the
audit can rebuild it from the tokens alone, to the bit.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .. import Cache, Plan
from ..conformance.cases import model_oracle
from ..contract.derived import span
from ..reference import compare, formats
from ..reference.compare import ATTENTION_TOLERANCE, Mismatch
from .audit import RECENT_ROWS, Audit
from .server import Attended, Server

_GATE_STEP = 200.0  # exp(-200) is 0 in fp32
Embedding = Callable[[Tensor, Tensor], Tensor]  # from tokens and their positions


@dataclasses.dataclass(eq=False)
class ExtendedServer(Server):
    """With candidate blocks it stands for two layers, and `Attended.picks` ends with the first one's blocks."""

    drafts: int

    def __post_init__(self) -> None:
        super().__post_init__()
        config, layout = self.attn.config, self.cache.layout
        widths = {"latent": config.latent_dim + config.rope_dim} if config.stride > 1 else {}
        widths |= {"index": config.index_dim} if config.ratio > 1 else {}
        self.states = {
            field: self.attn.pool_state(len(self.table), width * (1 + config.overlap), num_draft_tokens=self.drafts)
            for field, width in widths.items()
        }
        self.embeddings: dict[str, Embedding] = {"latent": self.model.latent, "index": self.model.index_k}
        self.window = None
        if config.window:
            assert layout.latent_format
            pages, size = self.cache.num_slots // layout.page_size, layout.page_size
            self.window = Cache.allocate(
                config.sliding, pages, page_size=size, latent_format=layout.latent_format, device=self.attn.device
            )

    def window_rows(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.model.latent(tokens + 1, positions)

    def _store(self, plan: Plan, tokens: Tensor, positions: Tensor) -> None:
        config, given = self.attn.config, {field: embed(tokens, positions) for field, embed in self.embeddings.items()}
        for field, state in self.states.items():
            values = given[field]
            gates = (
                (positions[:, None] + torch.arange(values.shape[1], device=values.device)) % span(config) * _GATE_STEP
            )
            if config.overlap:
                values, gates = torch.cat([-values, values], 1), gates.repeat(1, 2)
            given[field] = self.attn.pool(plan, state, values, gates)
        self.attn.store(plan, self.cache, given["latent"], given["index"])
        if self.window is not None:
            self.attn.store(plan, self.window, self.window_rows(tokens, positions), None)

    def _attend(self, plan: Plan, tokens: Tensor) -> Attended:
        attn, (q, index_q, weights) = self.attn, self.model.queries(tokens)
        blocks = plan.slots.new_empty(len(tokens), attn.config.blocks)
        if attn.config.blocks:
            attn.select(plan, self.cache, index_q, -weights, blocks_out=blocks)
        picks = attn.select(plan, self.cache, index_q, weights, within=blocks if attn.config.blocks else None)
        return Attended(torch.cat([picks, blocks], 1), attn.attend(plan, self.cache, q, picks, window=self.window))


class ExtendedAudit(Audit):
    server: ExtendedServer

    def cache(self) -> None:
        server = self.server
        for request, length in enumerate(server.lengths.tolist()):
            for field, read in (("latent", formats.read_latent), ("index", formats.read_index)):
                view = server.cache._view(field)
                size, count = view.page_size, length * view.page_size // server.cache.page_size
                if len(latest := self._range(max(0, count - RECENT_ROWS), count)):
                    slots = server.table[request, latest // size] * size + latest % size
                    rows = self._holding(field, self._made(field, server.history[request], latest))
                    if not torch.equal(read(view, slots), read(rows, self._range(0, len(latest)))):
                        raise Mismatch(f"cache: request {request}'s rows are not those of its tokens")

    def _token(self, request: int, sequence: Tensor, stored_at: Tensor, picks: Tensor, out: Tensor) -> None:
        server, config, length = self.server, self.server.attn.config, len(sequence)
        who = f"request {request} at position {length - 1}"
        q, index_q, weights = (values[0] for values in server.model.queries(sequence[-1:]))
        picks, blocks = (part[part >= 0] for part in picks.split([config.max_picks, config.blocks]))
        scored = self._range(0, max(length // config.stride - config.local, 0) // config.pool)
        scores = weights[:0]
        if len(scored):
            scores = compare.scores(
                self._holding("index", self._made("index", sequence, scored)), scored, index_q, weights
            )
        if config.blocks:
            model_oracle.check_blocks(who, config, -scores, blocks)
        error = model_oracle.check_picks(who, config, length, scores, picks, blocks if config.blocks else None)
        self.select_error = max(self.select_error, error)
        latest = self._range(max(0, length - config.window), length)
        rows = torch.cat([self._made("latent", sequence, picks.long()), server.window_rows(sequence[latest], latest)])
        error = compare.attention_error(self._holding("latent", rows), self._range(0, len(rows)), q, out)
        self.attend_error = max(self.attend_error, compare.require(f"output of {who}", error, ATTENTION_TOLERANCE))
        self.tokens += 1

    def _made(self, field: str, sequence: Tensor, numbers: Tensor) -> Tensor:
        """The request's rows, or keys, with these numbers."""
        config, embed = self.server.attn.config, self.server.embeddings[field]
        if field not in self.server.states:
            return embed(sequence[numbers], numbers)
        members = (numbers[:, None] + 1) * config.ratio + self._range(-span(config), 0)
        positions = members.clamp(min=0).flatten()
        values = embed(sequence[positions], positions).unflatten(0, members.shape)
        values[:, : -config.ratio] *= -1
        gates = (members[..., None] + self._range(0, values.shape[2])) % span(config)
        return values.gather(1, gates.masked_fill(members[..., None] < 0, -1).argmax(1, keepdim=True)).squeeze(1)

    def _holding(self, field: str, rows: Tensor) -> Cache:
        """A cache in the server's formats, with these in its first slots."""
        like, slots = self.server.cache, self._range(0, len(rows))
        config, layout = like.config._basic(), like.layout
        assert layout.latent_format
        cache = Cache.allocate(
            config,
            len(rows) // 64 + 1,
            latent_format=layout.latent_format,
            index_format=layout.index_format,
            device=like.device,
        )
        if field == "index":
            formats.write_index(cache, slots, rows)
        else:
            formats.write_latent(cache, slots, *rows.split([config.latent_dim, config.rope_dim], 1))
        return cache

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.server.cache.device)
