"""Requests of an extended model, with all that their tokens were given, so that each step can be held to the oracle.

Rows, keys and index queries hold fp4's values, as DeepSeek-V4.1's do. Every format keeps those exactly, so the oracle
needs nothing from the cache, and `store` is checked along with the rest.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...attention import SparseAttention
from ...batch import Batch
from ...cache import Cache
from ...config import Config
from ...plan import Plan
from ...reference.compare import Mismatch
from .. import checks
from ..spec import Step
from ..subject import Subject
from . import model_oracle as oracle

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_KEPT = ("latent", "window", "index_k", "values", "gates")
_MOST_CHECKED = 48  # tokens of one step


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    page_size: int = 256
    latent: str = "fp8"
    index: str = "fp8"
    slot_table: bool = False
    window_table: bool = False  # whether the window has pages and a table of its own
    sink: bool = True
    pooled: int = 16  # the width of what `pool` takes
    drafts: int = 4  # for which the state is made
    batch_invariant: bool = False
    workspace_bytes: int = 256 << 20


class Inputs(NamedTuple):
    latent: Tensor
    window: Tensor
    index_k: Tensor
    values: Tensor
    gates: Tensor
    q: Tensor
    index_q: Tensor
    index_weights: Tensor
    later_index_q: Tensor  # of a layer that selects within the candidate blocks


class Plans(NamedTuple):
    main: Plan
    window: Plan


Results = dict[str, Tensor]


class ModelScene:
    """The table has a row for each of `prefixes`, whose tokens the reference has stored and pooled."""

    def __init__(self, subject: Subject, model: Model, prefixes: list[int], room: int = 64) -> None:
        config, device, size = model.config, subject.device, model.page_size
        self.subject, self.model, self.config = subject, model, config
        options: dict[str, Any] = {"batch_invariant": model.batch_invariant, "workspace_bytes": model.workspace_bytes}
        self.attn = SparseAttention(config, device=device, kernels=subject.kernels, **options)
        rows, width = len(prefixes), -(-(max(prefixes) + room) // size)
        formats: dict[str, Any] = {"latent_format": model.latent, "index_format": model.index, "hadamard": False}
        self.cache = Cache.allocate(config, rows * width, page_size=size, device=device, **formats)
        self.window = None
        if config.window and config != config.sliding:
            self.window = Cache.allocate(config.sliding, rows * width, page_size=size, device=device, **formats)
        self.tables = [subject.permutation(rows * width).int().view(rows, width) for _ in range(1 + model.window_table)]
        if model.slot_table:
            offsets = torch.arange(size, dtype=torch.int32, device=device)
            self.tables = [(table[..., None] * size + offsets).flatten(1) for table in self.tables]
        self.state = (
            self.attn.pool_state(rows, model.pooled, num_draft_tokens=model.drafts) if config.ratio > 1 else None
        )
        self.bias = subject.normal(config.ratio, model.pooled)
        self.sink = 3 + subject.normal(config.heads) if model.sink else None
        self._history = {name: each.unflatten(0, (rows, -1)) for name, each in self._kept(rows * width * size).items()}
        self._fill(prefixes)

    def batches(self, step: Step, on_device: bool = False) -> list[Batch]:
        """One for each table."""
        subject, size = self.subject, 1 if self.model.slot_table else self.model.page_size
        prefixes = subject.tensor(step.prefixes) if on_device else step.prefixes
        options: dict[str, Any] = {"page_size": size, "rows": step.rows}
        if isinstance(step.new, int):
            return [Batch.verify(table, prefixes, step.new, **options) for table in self.tables]
        new = subject.tensor(step.new) if on_device else step.new
        return [Batch.extend(table, prefixes, new, num_tokens=step.num_tokens, **options) for table in self.tables]

    def plans(self, batches: list[Batch], **limits: int) -> Plans:
        plans = [self.attn.plan(batch, **limits) for batch in batches]
        return Plans(plans[0], plans[-1])

    def inputs(self, step: Step, rows: int | None = None) -> Inputs:
        """New ones, which replace those of any rejected drafts at the same positions."""
        config, subject, rows = self.config, self.subject, rows or step.num_tokens
        kept, row = self._kept(rows), config.latent_dim + config.rope_dim
        places, gains = self._places(step), [0.5] * rows
        for token, (_, position) in places.items():  # a new key then wins, unless another token's took its place
            gains[token] = 0.5 if (position + 1) % config.ratio else 2.0
        kept["index_k"] *= subject.tensor(gains, torch.bfloat16)[:, None]
        for token, (request, position) in places.items():
            for name in _KEPT:
                self._history[name][request, position] = kept[name][token]
        q = (subject.normal(rows, config.heads, row) / (2 * config.scale * row**0.5)).bfloat16()
        index_q, later = (self._fp4(rows, config.index_heads, config.index_dim) for _ in range(2))
        weights = 0.5 + subject.normal(rows, config.index_heads)
        return Inputs(**kept, q=q, index_q=index_q, index_weights=weights, later_index_q=later)

    def run(self, plans: Plans, inputs: Inputs) -> Results:
        attn, config, plan, cache = self.attn, self.config, plans.main, self.cache
        results = self._write(attn, plans, inputs._asdict())
        if config.blocks:
            blocks = results["blocks"] = plan.slots.new_empty(len(inputs.q), config.blocks)
            results["first picks"] = attn.select(plan, cache, inputs.index_q, inputs.index_weights, blocks_out=blocks)
            results["picks"] = attn.select(plan, cache, inputs.later_index_q, inputs.index_weights, within=blocks)
        elif config.topk:
            results["picks"] = attn.select(plan, cache, inputs.index_q, inputs.index_weights)
        window = self.window and ((plans.window, self.window) if self.model.window_table else self.window)
        results["out"], results["lse"] = attn.attend(
            plan, cache, inputs.q, results.get("picks"), window=window, sink=self.sink, return_lse=True
        )
        return results

    def step(self, step: Step, rows: int | None = None) -> None:
        plans, inputs = self.plans(self.batches(step)), self.inputs(step, rows)
        self.check(step, inputs, self.run(plans, inputs))
        plans.main.check()

    def check(self, step: Step, inputs: Inputs, results: Results) -> None:
        """Every padding row, and of a long step's tokens the first, the last and some between."""
        places, rows = self._places(step), len(inputs.q)
        padding = self.subject.tensor([token for token in range(rows) if token not in places], torch.int64)
        for name, got in results.items():
            if not got.is_floating_point():
                checks.picks_form(got, rows, self.config.blocks if name == "blocks" else self.config.max_picks)
            empty = -torch.inf if name == "lse" else 0 if got.is_floating_point() else -1
            checks.equal(f"padding's {name}", got[padding], torch.full_like(got[padding], empty))
        tokens, third = list(places), _MOST_CHECKED // 3
        for token in sorted({*tokens[:third], *tokens[-third:], *tokens[:: len(tokens) // third | 1]}):
            own = {
                name: got[token] if got.is_floating_point() else got[token][got[token] >= 0]
                for name, got in results.items()
            }
            self._check_token(*places[token], Inputs(*(each[token] for each in inputs)), own)

    def _check_token(self, request: int, position: int, inputs: Inputs, got: Results) -> None:
        config, who, tokens = self.config, f"position {position} of row {request}", position + 1
        latent, window, keys, values, gates = (self._history[name][request, :tokens] for name in _KEPT)
        if "pooled" in got:
            expected = oracle.pooled(config, values, gates, self.bias)
            if not (error := float((got["pooled"] - expected).abs().max())) <= 1e-5 * float(expected.abs().max()):
                raise Mismatch(f"pooled value of {who}: it is off by {error:.3g}")
        if "picks" in got:
            scores = oracle.scores(config, keys, inputs.index_q, inputs.index_weights)
            if "blocks" in got:
                oracle.check_blocks(who, config, scores, got["blocks"])
                oracle.check_picks(who, config, tokens, scores, got["first picks"], None)
                scores = oracle.scores(config, keys, inputs.later_index_q, inputs.index_weights)
            oracle.check_picks(who, config, tokens, scores, got["picks"], got.get("blocks"))
        if "out" in got:
            out, lse = oracle.attention(config, latent, window, inputs.q, got.get("picks"), self.sink)
            try:
                checks.attention(got["out"][None], out[None])
                checks.lse(got["lse"][None], lse[None])
            except Mismatch as wrong:
                raise Mismatch(f"{who}: {wrong}") from None

    def pool(self, plan: Plan, inputs: Inputs) -> Results:
        assert self.state is not None
        return {"pooled": self.attn.pool(plan, self.state, inputs.values, inputs.gates, self.bias)}

    def _write(self, attn: SparseAttention, plans: Plans, given: dict[str, Tensor]) -> Results:
        attn.store(plans.main, self.cache, given["latent"], given["index_k"] if self.config.topk else None)
        if self.window is not None:
            attn.store(plans.window, self.window, given["window"], None)
        if self.state is None:
            return {}
        return {"pooled": attn.pool(plans.main, self.state, given["values"], given["gates"], self.bias)}

    def _fill(self, prefixes: list[int]) -> None:
        reference = SparseAttention(self.config, device=self.subject.device, kernels="reference")
        plans = [reference.plan(batch) for batch in self.batches(Step([0] * len(prefixes), prefixes))]
        given = {
            name: torch.cat([own[:prefix] for own, prefix in zip(each, prefixes, strict=True)])
            for name, each in self._history.items()
        }
        self._write(reference, Plans(plans[0], plans[-1]), given)

    def _kept(self, rows: int) -> dict[str, Tensor]:
        config, normal = self.config, self.subject.normal
        latent, window = (self._fp4(rows, config.latent_dim + config.rope_dim) for _ in range(2))
        pooling = normal(rows, self.model.pooled), 2 * normal(rows, self.model.pooled)
        return dict(zip(_KEPT, (latent, window, self._fp4(rows, config.index_dim), *pooling), strict=True))

    def _fp4(self, *shape: int) -> Tensor:
        values = self.subject.tensor([*_FP4, *(-value for value in _FP4[1:])], torch.bfloat16)
        return values[self.subject.integers(0, len(values), *shape)]

    @staticmethod
    def _places(step: Step) -> dict[int, tuple[int, int]]:
        """The row and the position of each token that is not padding."""
        tokens = ((request, node) for request in step.requests() for node in range(request.new))
        return {token: (each.row, each.prefix + node) for token, (each, node) in enumerate(tokens) if each.prefix >= 0}
