"""`topk` is exact, on the rows that defeat radix, sampling and threshold methods."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...attention import topk
from .. import checks, oracle
from ..case import Group, Size
from ..geometry import REAL_K
from ..subject import Subject

GROUP = Group("topk", ("topk",), refits=True)
_Row = Callable[[Subject, Tensor], Tensor]  # from the positions, as fp32, to their scores


def _among(*values: float) -> _Row:
    return lambda subject, at: subject.tensor(values, torch.float32)[subject.integers(0, len(values), len(at))]


def _sprinkled(value: float, share: float) -> _Row:
    return lambda subject, at: subject.normal(len(at)).masked_fill(subject.uniform(len(at)) < share, value)


def _above_zeros(count: int) -> _Row:
    return lambda subject, at: subject.uniform(len(at)) * (subject.uniform(len(at)) < count / len(at))


def _bits(low: int, stop: int) -> _Row:
    return lambda subject, at: subject.integers(low, stop, len(at)).int().view(torch.float32)


def _every(period: int, gain: float) -> _Row:
    """Misleads a sample of every `period`-th score."""
    return lambda subject, at: subject.normal(len(at)) + gain * (at % period == 0)


def _every_eighth_run(phase: int, gain: float) -> _Row:
    """Misleads a sample of one run of 8 scores in eight: its threshold is too high, or with a loss too low."""
    return lambda subject, at: subject.normal(len(at)) + gain * (at // 8 % 8 == phase)


_ROWS: dict[str, list[_Row]] = {
    "random": [
        lambda subject, at: subject.normal(len(at)),
        lambda subject, at: -subject.uniform(len(at)) - 1,
        lambda subject, at: subject.normal(len(at)).mul(12).exp(),
        _bits(-(2**31), 2**31),
    ],
    "sorted": [
        lambda subject, at: at,
        lambda subject, at: -at,
        lambda subject, at: at // 100,
        lambda subject, at: -(at - len(at) // 2).abs(),
    ],
    "periodic": [
        lambda subject, at: at % 2,
        lambda subject, at: at % 257,
        _every(4, 50),
        _every(32, 50),
        _every(16, -50),
        lambda subject, at: subject.normal(len(at)) + 50 * (at % 1024 < 32),
    ],
    "ties": [
        _among(1.5),
        _among(-2, 0, 1, 3),
        _among(0.0, -0.0),
        lambda subject, at: subject.normal(len(at)).bfloat16().float(),
        lambda subject, at: (subject.normal(len(at)) - 3).relu(),
    ],
    "plateaus": [  # the cut lies at equal scores, which are dense, sparse, or all late in the row
        lambda subject, at: (subject.normal(len(at)) - 4).relu(),
        lambda subject, at: subject.normal(len(at)).masked_fill(subject.uniform(len(at)) < 6000 / len(at), 3.75),
        lambda subject, at: subject.normal(len(at)).masked_fill(at >= len(at) - 5000, 3.75),
        _above_zeros(1900),
        _above_zeros(2750),  # the cut lies above them, but a threshold that leaves a margin does not
    ],
    "close": [
        _bits(0x3F800000, 0x3F800004),
        _bits(0x3F800000, 0x3F801000),
        lambda subject, at: _bits(0, 300)(subject, at) * _among(1, -1)(subject, at),  # subnormals
        lambda subject, at: 1e5 + subject.normal(len(at)),  # all above fp16's range
        lambda subject, at: (
            (1 + subject.uniform(len(at)) * 1e-4).masked_fill(at == 5, 3e38).masked_fill(at == 9, -3e38)
        ),
    ],
    "not-finite": [
        _sprinkled(torch.nan, 0.5),
        _sprinkled(-torch.inf, 0.999),
        _sprinkled(torch.inf, 0.001),
        _sprinkled(torch.inf, 0.6),
        _among(torch.nan, -torch.inf),
        _bits(-0x800010, -0x7FFF00),  # the lowest finite values, -inf, and NaNs with the sign bit
    ],
}


def _refitted(subject: Subject, k: int = REAL_K) -> int:
    return subject.geometry.config.topk if subject.geometry else k


def check_topk(subject: Subject, scores: Tensor, lengths: Sequence[int] | Tensor, k: int) -> None:
    """The right picks, and the same bits from a second call. Scores past a row's length would all win."""
    k = _refitted(subject, k)
    counts = torch.as_tensor(lengths, dtype=torch.int32, device=subject.device)
    scores.masked_fill_(torch.arange(scores.shape[1], device=subject.device) >= counts[:, None], torch.inf)
    before = scores.clone()
    picks = topk(scores, counts, k, kernels=subject.kernels)
    checks.same_bits("scores, which are only to be read", scores, before)
    checks.same_picks(picks, oracle.topk(scores, counts, k))
    checks.same_bits("picks of a second call", topk(scores, counts, k, kernels=subject.kernels), picks)


def _adversarial(subject: Subject, rows: list[_Row], width: int, k: int, copies: int = 1) -> None:
    positions = torch.arange(width, dtype=torch.float32, device=subject.device)
    scores = torch.stack([row(subject, positions) for row in rows * copies])
    check_topk(subject, scores, [width - 13 * number for number in range(len(scores))], k)


for _name, _rows in _ROWS.items():
    GROUP.add(_name, _adversarial, _rows, 9000, 2048)
    GROUP.add(f"{_name}-4k", _adversarial, _rows, 4000, 2048, size=Size.MEDIUM)
    GROUP.add(f"{_name}-128k", _adversarial, _rows, 1 << 17, 2048, size=Size.MEDIUM)
    GROUP.add(f"{_name}-1m", _adversarial, _rows, 1 << 20, 2048, size=Size.LARGE)
    GROUP.add(f"{_name}-many-rows", _adversarial, _rows, 40000, 2048, 80, size=Size.LARGE)
for _k in (1, 77, 2047, 5000):
    GROUP.add(f"k-{_k}", _adversarial, [_ROWS["random"][0], _ROWS["ties"][1]], 6000, _k, refits=False)
# A gain of 50 leaves too few scores past the threshold or too many, and one of 1 misses by less.
GROUP.add("misleading-samples", _adversarial, [_every_eighth_run(0, gain) for gain in (50, -50, 1, -1)], 9000, 2048)
_rows = [_every_eighth_run(phase, gain) for phase in range(8) for gain in (50, -50, 1, -1)]
GROUP.add("misleading-samples-128k", _adversarial, _rows, 1 << 17, 2048, size=Size.LARGE)
GROUP.add("misleading-samples-many-rows", _adversarial, _rows, 32768, 2048, 10, size=Size.LARGE)


@GROUP.case()
def lengths_around_k(subject: Subject) -> None:
    k = _refitted(subject)
    scores = subject.normal(8, k + 256)
    scores[:, 1] = torch.nan
    scores[:, 2] = -torch.inf
    check_topk(subject, scores, [0, 1, 3, k - 1, k, k + 1, k + 2, k + 256], k)


def _gaussian(subject: Subject, width: int, lengths: list[int], k: int = 2048) -> None:
    check_topk(subject, subject.normal(len(lengths), width), lengths, k)


GROUP.add("one-long-row", _gaussian, 67000, [66999])  # long enough for several blocks to share it and its sample
# More rows than an H100 has multiprocessors, and one that is long enough to be sampled.
GROUP.add("many-short-rows", _gaussian, 5000, [5000, *range(133)], 100, refits=False)
# Either side of the lengths at which a block's registers are full.
_lengths = [full + more for full in (4352, 4608) for more in (0, 1)]
GROUP.add("full-registers", _gaussian, 4609, _lengths, size=Size.MEDIUM)
GROUP.add("full-registers-many-rows", _gaussian, 4609, _lengths * 40, size=Size.LARGE)
GROUP.add("narrower-than-k", _gaussian, 5, [5, 2])
GROUP.add("negative-length", _gaussian, 2304, [-1, 2304, -(2**31)])
# Only lengths on a GPU can be too long without an error.
GROUP.add("length-past-row", _gaussian, 4096, [4097, 2**31 - 1, 5000], size=Size.LARGE)


@GROUP.case()
def unaligned_rows(subject: Subject) -> None:
    check_topk(subject, subject.normal(4, 4103)[:, 1:-1], [4101, 4100, 2051, 4099], 2048)


@GROUP.case(size=Size.LARGE)
def ragged_rows(subject: Subject) -> None:
    for rows, width in ((1, 300001), (7, 150000), (130, 70000), (3000, 9000)):
        check_topk(subject, subject.normal(rows, width), subject.integers(0, width + 1, rows), 2048)


@GROUP.case(graph=True)
def graph(subject: Subject) -> None:
    scores, lengths = subject.normal(4, 70000), subject.tensor([1, 1, 1, 1])
    replay = subject.replayable(lambda: topk(scores, lengths, _refitted(subject), kernels=subject.kernels))
    for counts in ([70000, 3000, 0, 2048], [5, 69999, 40000, 2049]):
        scores.copy_(subject.normal(4, 70000).bfloat16())
        lengths.copy_(subject.tensor(counts))
        checks.same_picks(replay(), oracle.topk(scores, lengths, _refitted(subject)))
