"""The parts of each operation's contract, and which of them a provider's results exercise."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from .report import Report, Result


class Part(NamedTuple):
    name: str
    cases: str  # globs; any one of these cases exercises it
    core: bool = False  # a provider may decline the others, but without this one it has not passed

    def has(self, case: str) -> bool:
        return any(fnmatchcase(case, pattern) for pattern in self.cases.split())


_GRAPHS = Part("graph replay", "layer/graph*")
_INVARIANCE = Part("batch invariance", "layer/invariant* layer/split-invariant*")
_EVERY_PICK = Part("every pick", "attend/every-pick*", core=True)
PARTS = {
    "plan": (
        Part("batches", "plan/decode plan/verify plan/extend plan/mixed", core=True),
        Part("updates", "plan/update*", core=True),
        Part("bad batches", "plan/outruns-* plan/row-outside-table plan/bad-*", core=True),
        Part("trees", "plan/tree*"),
        Part("splits", "plan/halves"),
        Part("slot tables", "plan/slot-table"),
        _GRAPHS,
    ),
    "store": (
        Part("bytes", "store/fp8 store/plain store/raw-and-preshuffled store/*-only", core=True),
        Part("rounding", "store/rounding* store/*-values"),
        Part("strides", "store/page-stride* store/paired-and-strided"),
        Part("slot tables", "store/slot-table"),
        Part("pages outside the cache", "store/slot-outside-cache layer/pages-outside-cache"),
        Part("caches past 2 GiB", "faults/far-*-store"),
        _GRAPHS,
    ),
    "score": (
        Part("decode", "select/decode*"),
        Part("verify", "select/verify* select/*-drafts"),
        Part("prefill", "select/extend* select/first-prefill select/serving-prefill*"),
        Part("padding", "select/mixed* select/strided-with-out faults/queries-padded", core=True),
        Part("ties and ranges", "select/equal-scores select/weights-and-ranges", core=True),
        Part("the tree mask", "select/tree*"),
        Part("passes", "select/many-passes* select/workspace-of-one-row"),
        Part("strides", "select/page-stride* select/strided-with-out"),
        Part("slot tables", "select/slot-table*"),
        Part("pages outside the cache", "select/pages-outside-cache"),
        Part("caches past 2 GiB", "faults/far-index-page-select"),
        Part("serving sizes", "select/serving-*"),
        _INVARIANCE,
        _GRAPHS,
    ),
    "topk": (
        Part("ties", "topk/ties* select/equal-scores", core=True),
        Part("short rows", "topk/lengths-around-k select/decode* select/verify*", core=True),
        Part("close scores", "topk/close*"),
        Part("NaN and infinities", "topk/not-finite*"),
        Part("misleading samples", "topk/misleading-samples* topk/periodic*"),
        Part("unaligned rows", "topk/unaligned-rows"),
        Part("within select", "select/*"),
        Part("serving sizes", "topk/*-1m topk/*-many-rows select/serving-*"),
        Part("graph replay", "topk/graph layer/graph*"),
    ),
    "attend": (
        Part("decode", "attend/decode"),
        Part("verify", "attend/verify"),
        Part("prefill", "attend/extend attend/short-prompts* attend/serving-prefill*"),
        Part("padding", "attend/mixed attend/*-rows-* faults/queries-padded", core=True),
        _EVERY_PICK,
        Part("picks to ignore", "attend/ignored-picks*", core=True),
        Part("extreme values", "attend/extreme-logits attend/peaked-* attend/wide-* attend/huge-*", core=True),
        Part("the tree mask", "attend/ignored-picks-tree*"),
        Part("sinks", "attend/sink*"),
        Part("the lse", "attend/lse attend/sink-and-lse*"),
        Part("strides", "attend/page-stride* attend/paired-and-strided"),
        Part("slot tables", "attend/slot-table"),
        Part("pages outside the cache", "attend/pages-outside-cache"),
        Part("caches past 2 GiB", "faults/far-*-attend"),
        Part("serving sizes", "attend/serving-*"),
        _INVARIANCE,
        _GRAPHS,
    ),
    "accept": (
        Part("chains", "accept/greedy accept/sampled", core=True),
        Part("sampling", "accept/sampled*"),
        Part("trees", "accept/*-trees"),
        Part("top-k and top-p", "accept/top-?"),
        Part("draft probabilities", "accept/draft-probs"),
        Part("serving sizes", "accept/serving-*"),
    ),
    "commit": (
        Part("paths", "commit/fp8 commit/plain commit/raw-and-preshuffled commit/*-only", core=True),
        Part("bad paths", "commit/bad-path commit/outruns-table"),
        Part("no waiting", "commit/never-waits"),
    ),
}


class Exercise(NamedTuple):
    """How far one part was tested."""

    operation: str
    part: Part
    results: list[Result]  # of its cases that the run included

    @property
    def done(self) -> bool:
        return any(result.ran and not result.mocked for result in self.results)

    @property
    def obstacle(self) -> str:
        if not self.results:
            return "not in this run"
        first = self.results[0]
        return "only against a mock" if first.mocked else " ".join(first.message.split()) or first.status


class Coverage:
    """That of one provider in a report."""

    def __init__(self, report: Report, kernels: str) -> None:
        results = [result for result in report.results if result.kernels == kernels]
        survey = report.surveys.get(kernels)
        self.kernels, self.operations = kernels, survey.operations if survey else _operations(results)
        self.ran = any(result.ran for result in results)
        self.parts = [
            Exercise(operation, part, [result for result in results if part.has(result.case)])
            for operation in self.operations
            for part in PARTS.get(operation, [Part("its cases", f"{operation}/*")])
        ]
        # A report without surveys is older than the cases for every pick.
        self.gaps = [
            each for each in self.parts if each.part.core and not each.done and (survey or each.part != _EVERY_PICK)
        ]
        self.whole = bool(self.parts) and not self.gaps and bool(survey or not report.pattern)

    @property
    def declined(self) -> list[Exercise]:
        """The core parts whose cases were tried, and did not run."""
        return [each for each in self.gaps if each.results]

    @property
    def fraction(self) -> str:
        return f"{sum(each.done for each in self.parts)}/{len(self.parts)}"

    def lines(self) -> Iterator[str]:
        """For each operation, what was exercised, and what was not by its reason."""
        for operation in self.operations:
            own = [each for each in self.parts if each.operation == operation]
            missed: dict[str, list[str]] = {}
            for each in own:
                if not each.done:
                    missed.setdefault(each.obstacle.replace(f"{self.kernels}: ", ""), []).append(each.part.name)
            if done := [each.part.name for each in own if each.done]:
                yield f"{operation}, exercised: {', '.join(done)}"
            for reason, names in missed.items():
                which = "any of it" if len(names) == len(own) else ", ".join(names)
                yield f"{operation}, not exercised: {which} ({reason})"


def named(parts: list[Exercise]) -> str:
    by_operation: dict[str, list[str]] = {}
    for each in parts:
        by_operation.setdefault(each.operation, []).append(each.part.name)
    return "; ".join(f"{operation} ({', '.join(names)})" for operation, names in by_operation.items())


def _operations(results: list[Result]) -> list[str]:
    """Where a report does not list them: those whose own cases ran."""
    groups = {result.case.partition("/")[0] for result in results if result.ran}
    if "select" in groups and ("plan" in groups or "topk" not in groups):  # a lone top-k runs these cases too
        groups.add("score")
    return [operation for operation in PARTS if operation in groups]
