"""How the benchmark times: graph replay, a cold L2 cache, a rested card, and the median."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

REPEATS = 9
# Replays run in bursts, each followed by REST times its length of idling. Otherwise the card's power limit sets in at
# some point of a heavy timing, and slows the replays after it by up to 18%.
REST, BURST_MS = 3, 5.0
_FLUSH_BYTES = 512 << 20  # twice the largest last-level cache of a supported GPU

Call = Callable[[], object]


def time_us(calls: Sequence[Call], device: torch.device | None = None, *, rest: bool = True) -> float:
    """Median microseconds for one of `calls`, which share one graph. Give each call cache rows of its own.

    `device` is the current GPU by default. A CPU has no graphs, so there the calls run as they are.
    """
    if not (torch.cuda.is_available() if device is None else device.type == "cuda"):
        return host_us(lambda: [call() for call in calls], torch.device("cpu"), repeats=1) / len(calls)
    graph, flush = capture(calls), _flush_buffer(torch.cuda.current_device())

    def burst(replays: int) -> list[float]:
        spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(replays)]
        for start, end in spans:
            flush.sum()  # a read evicts everything, and leaves no dirty line to write back
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        if rest:
            time.sleep(REST * spans[0][0].elapsed_time(spans[-1][1]) / 1e3)
        return [start.elapsed_time(end) for start, end in spans]

    (warm_up_ms,) = burst(1)
    size = max(1, int(BURST_MS / warm_up_ms)) if rest else REPEATS
    times = [ms for done in range(0, REPEATS, size) for ms in burst(min(size, REPEATS - done))]
    return statistics.median(times) * 1e3 / len(calls)


def host_us(call: Call, device: torch.device, repeats: int = 15) -> float:
    """Median microseconds until `call` returns, without waiting for the work that it queued."""
    call()
    times = []
    for _ in range(repeats):
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # a full queue would make the next launch wait
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """One graph of `calls`. Each also runs once beforehand, so that nothing compiles during the capture."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    # Not torch.cuda.graph, which empties the allocator's cache each time and takes longer than most measurements.
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _flush_buffer(device: int) -> Tensor:
    return torch.zeros(_FLUSH_BYTES // 8, dtype=torch.int64, device=device)
