"""Other projects' kernels on a workload, bare: padding, planning, quantisation and gathering are done beforehand."""

import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..reference import formats
from ..reference.compare import SCORE_TOLERANCE
from .data import Sample, WorkloadData
from .timing import time_us
from .workloads import PAGE_SIZE

MODULES = {
    "deepgemm": "deep_gemm",
    "sglang": "sglang.kernels.ops.attention.dsv4.topk",
    "flashmla": "flash_mla",
    "flashinfer": "flashinfer",
}
_FLASHMLA_HEADS = 64

# A stage takes the number of the copy, and for top-k that copy's scores. Each candidate has a name and a set-up.
Stage = Callable[..., Any]
Candidates = Iterator[tuple[str, Callable[[], Stage]]]


def load(names: Collection[str]) -> tuple[dict[str, ModuleType], dict[str, str]]:
    """The peers that import, and for each of `names` its version or why it does not."""
    modules, status = {}, {}
    for name in names:
        package = MODULES[name].partition(".")[0]
        try:
            modules[name] = importlib.import_module(MODULES[name])
            status[name] = str(getattr(importlib.import_module(package), "__version__", "installed"))
        except Exception as error:  # vendor libraries fail to load in many ways, and each is reported
            missing = isinstance(error, ModuleNotFoundError) and error.name == package
            status[name] = "not installed" if missing else first_line(error)
    return modules, status


class Peers:
    """Times every installed candidate for each stage, then the fastest three in one graph."""

    def __init__(self, data: WorkloadData, modules: Mapping[str, ModuleType], picks: list[Tensor] | None) -> None:
        """`picks` feed attention where no peer can select."""
        self.data, self.modules, workload = data, modules, data.workload
        codes, scales = formats.quantise_index(data.cache, data.index_q)
        self.index_q, self.weights = codes.view(torch.float8_e4m3fn), data.weights * scales
        # Engines dequantise the context before a prefill, so there a pick's position is its row.
        self.gathered = workload.prefill and workload.latent_format == "fp8"
        self.tables = [pages.repeat_interleave(workload.new, 0) for pages in data.page_tables]
        if self.gathered:
            self.tables = [torch.arange(workload.pages[0]).to(table).expand_as(table).clone() for table in self.tables]
        self.selected = picks is not None
        self.picks = [data.visible.new_full((workload.tokens, data.config.topk), -1) for _ in self.tables]
        for copy, positions in enumerate(picks or ()):
            self.picks[copy].copy_(positions if self.gathered else data.slots_of(copy, positions))
        self.times: dict[str, dict[str, float]] = {"score": {}, "topk": {}, "attend": {}}
        self.failures: dict[str, str] = {}

    def measure(self, allowance_us: float) -> dict[str, Any]:
        copies, total = range(self.data.copies), None
        score = self._fastest("score", self._scorers(), self._time_score)
        topk = score and self._fastest("topk", self._selectors(), functools.partial(self._time_topk, score))
        if score and topk:
            for copy in copies:
                topk(copy, score(copy))
        attend = self._fastest("attend", self._attenders(), self._time_attend) if topk or self.selected else None
        if score and topk and attend:
            total = self._time(lambda copy: (topk(copy, score(copy)), attend(copy))) + allowance_us
        best = {stage: min(times, key=times.__getitem__, default=None) for stage, times in self.times.items()}
        times = {stage: name and self.times[stage][name] for stage, name in best.items()}
        return {
            "providers": best,
            "us": {**times, "allowance": allowance_us, "total": total},
            "candidates": self.times,
            "failures": self.failures,
        }

    def _fastest(self, stage: str, candidates: Candidates, time: Callable[[Stage], float]) -> Stage | None:
        runs, times = {}, self.times[stage]
        for name, prepare in candidates:
            try:
                runs[name] = prepare()
                times[name] = time(runs[name])
            except Exception as error:  # a peer that fails or is wrong is reported, and never counted
                self.failures[f"{stage} {name}"] = first_line(error)
        return runs[min(times, key=times.__getitem__)] if times else None

    def _time(self, run: Stage) -> float:
        return time_us([functools.partial(run, copy) for copy in range(self.data.copies)], self.data.device)

    def _time_score(self, score: Stage) -> float:
        def error(sample: Sample) -> float:
            row = score(sample.copy)[sample.token, : len(sample.scores)]
            return float((row - sample.scores).abs().max() / sample.scores.abs().max())

        self.data.check("scores", error, SCORE_TOLERANCE)
        return self._time(score)

    def _time_topk(self, score: Stage, topk: Stage) -> float:
        kept, self.picks = self.picks, [torch.full_like(picks, -2) for picks in self.picks]
        try:
            for copy in range(self.data.copies):
                topk(copy, score(copy))
            self.data.check_picks(self.picks, as_slots=not self.gathered)
            return time_us([functools.partial(topk, 0, score(0))] * self.data.copies, self.data.device)
        finally:
            self.picks = kept

    def _time_attend(self, attend: Stage) -> float:
        copies = range(self.data.copies)
        self.data.check_outputs(self.picks, [attend(copy) for copy in copies], as_slots=not self.gathered)
        return self._time(attend)

    def _scorers(self) -> Candidates:
        if "deepgemm" not in self.modules:
            return
        if self.data.workload.prefill:
            yield "deepgemm", self._deepgemm_prefill
            return
        for group in (1, 2):  # tokens of a request that it scores in one read of the keys
            if self.data.workload.new % group == 0:
                yield f"deepgemm x{group}", functools.partial(self._deepgemm_paged, group)

    def _selectors(self) -> Candidates:
        if "sglang" in self.modules:
            yield "sglang", self._sglang_topk
        if "flashinfer" in self.modules:
            yield "flashinfer", self._flashinfer_topk

    def _attenders(self) -> Candidates:
        workload = self.data.workload
        fp8 = workload.latent_format == "fp8" and not self.gathered
        if "flashmla" in self.modules:
            yield ("flashmla fp8", self._flashmla_fp8) if fp8 else ("flashmla bf16", self._flashmla_bf16)
        full = min(workload.contexts) - workload.new + 1 >= workload.config.topk
        if "flashinfer" in self.modules and full and not fp8 and not workload.prefill:
            yield "flashinfer bf16", self._flashinfer_mla

    def _deepgemm_paged(self, group: int) -> Stage:
        data, library, index = self.data, self.modules["deepgemm"], self.data.cache.index
        assert index is not None
        queries, lengths = self.index_q.unflatten(0, (-1, group)), data.visible.view(-1, group)
        keys, tables = index.view(len(index), PAGE_SIZE, 1, -1), [t[::group].contiguous() for t in self.tables]
        schedule = library.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, library.get_num_sms())
        width = max(data.workload.pages) * PAGE_SIZE
        return lambda copy: library.fp8_paged_mqa_logits(
            queries, keys, self.weights, lengths, tables[copy], schedule, width, False
        )

    def _deepgemm_prefill(self) -> Stage:
        data, library = self.data, self.modules["deepgemm"]
        codes, scales = (field[data.page_tables[0][0].long()].flatten(0, 2) for field in data.cache._index_fields())
        keys = codes.view(torch.float8_e4m3fn), scales.view(torch.float32).flatten()
        starts = torch.zeros_like(data.visible)
        return lambda copy: library.fp8_mqa_logits(self.index_q, keys, self.weights, starts, data.visible, False)

    def _sglang_topk(self) -> Stage:
        library, lengths = self.modules["sglang"], self.data.visible
        schedule = library.plan_topk_v2(lengths)
        return lambda copy, scores: library.topk_transform_paged_v2(
            scores, lengths, self.tables[copy], self.picks[copy], PAGE_SIZE, schedule, deterministic=True
        )

    def _flashinfer_topk(self) -> Stage:
        select = functools.partial(self.modules["flashinfer"].top_k_page_table_transform, page_size=PAGE_SIZE)
        lengths, k = self.data.visible, self.data.config.topk
        return lambda copy, scores: select(
            scores, self.tables[copy], lengths, k, dsa_graph_safe=True, out=self.picks[copy]
        )

    def _flashmla_fp8(self) -> Stage:
        library, config, latent = self.modules["flashmla"], self.data.config, self.data.cache.latent
        assert latent is not None
        decode = _on_hopper(library.flash_mla_with_kvcache, softmax_scale=config.scale, is_fp8_kvcache=True)
        q, rows, schedule = self._padded_q()[:, None], latent.unsqueeze(2), library.get_mla_metadata()[0]
        return lambda copy: decode(
            q, rows, None, None, config.latent_dim, schedule, indices=self.picks[copy].unsqueeze(1)
        )[0].squeeze(1)

    def _flashmla_bf16(self) -> Stage:
        prefill = _on_hopper(self.modules["flashmla"].flash_mla_sparse_fwd, sm_scale=self.data.config.scale)
        q, rows = self._padded_q(), self._bf16_rows()
        return lambda copy: prefill(q, rows, self.picks[copy].unsqueeze(1))[0]

    def _flashinfer_mla(self) -> Stage:
        """Its paged kernel with pages of one row, and each token a request."""
        data, config = self.data, self.data.config
        widths, starts = (config.latent_dim, config.rope_dim), torch.arange(len(data.q) + 1, dtype=torch.int32)
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=data.device)
        parts, wrappers = (*data.q.split(widths, -1), *self._bf16_rows().split(widths, -1)), []
        for picks in self.picks:
            wrappers.append(self.modules["flashinfer"].mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3"))
            wrappers[-1].plan(
                *(starts, starts * config.topk, picks.flatten(), torch.full_like(starts[1:], config.topk)),
                *(config.heads, *widths, 1, False, config.scale, data.q.dtype, data.q.dtype),
            )
        return lambda copy: wrappers[copy].run(*parts)

    def _padded_q(self) -> Tensor:
        return torch.nn.functional.pad(self.data.q, (0, 0, 0, -self.data.config.heads % _FLASHMLA_HEADS))

    def _bf16_rows(self) -> Tensor:
        data, latent = self.data, self.data.cache.latent
        assert latent is not None
        if not self.gathered:
            return latent.flatten(0, 1).unsqueeze(1)
        positions = torch.arange(data.workload.contexts[0], device=data.device)
        return formats.read_latent(data.cache, data.slots_of(0, positions)).bfloat16().unsqueeze(1)


def _on_hopper(function: Stage, **options: Any) -> Stage:
    """SGLang's build of FlashMLA keeps the Hopper kernels behind a flag."""
    if "use_legacy" in inspect.signature(function).parameters:
        options["use_legacy"] = True
    return functools.partial(function, **options)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
