"""The requests that every side of a comparison serves. Each draws the same prompts, since it makes the same calls."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .models import VOCABULARY

K = 1024
# Requests, and the tokens of each.
PREFILLS = (1, 128), (1, K), (1, 2 * K), (1, 4 * K), (8, K), (32, 2 * K), (1, 8 * K), (1, 32 * K)
DECODES = (1, 32 * K), (32, 2 * K)
MOST_REQUESTS, CACHED_TOKENS = 32, 76 * K
FORCED, WATCHED = 0, range(1, 513)  # both sides are made to continue alike, and report the odds of other tokens
_FEW_STEPS, _MANY_STEPS = 8, 136
_MS_A_ROW, _MS_A_NOISY_ROW, _USUAL_ROUNDS, _STANDARD_ERROR = 700, 4000, 11, 0.01

Prompts = list[list[int]]
Odds = list[list[list[float]]]  # by request, step and watched token


class Engine(Protocol):
    def generate(self, prompts: Prompts, tokens: int) -> object:
        """Exactly that many for each, greedily."""

    def odds(self, prompts: Prompts, steps: int) -> Odds:
        """The first two requests' log-probabilities, while every step is made to choose FORCED."""

    def flush_cache(self) -> None: ...

    def close(self) -> None: ...


def outputs(engine: Engine) -> dict[str, Odds]:
    """For each shape, two requests' log-probabilities at three steps. The two differ only in their context."""
    found = {}
    for requests, tokens in PREFILLS:
        pair = _prompts(max(2, requests), tokens, "outputs")
        batches = [pair] if requests > 1 else [pair[:1], pair[1:]]
        found[_label("Prompts", requests, tokens)] = [each for batch in batches for each in engine.odds(batch, 3)]
    prompts = _prompts(8, K, "cached")
    engine.generate([prompt[: K // 2] for prompt in prompts], 1)
    return found | {_label("Prompts half in the cache", 8, K): engine.odds(prompts, 3)}


def timings(sides: Mapping[str, Callable[..., Any]]) -> dict[str, dict[str, list[float]]]:
    """Milliseconds by side, row and round. A side runs the function that it is given on its engine.

    The sides take each first token in turn, since a host's speed drifts by more than they differ.
    """
    found: dict[str, dict[str, list[float]]] = {name: {} for name in sides}
    for shape in PREFILLS:
        rounds: dict[str, list[float]] = {name: [] for name in sides}
        while not all(map(are_enough, rounds.values())):
            for name, run in sides.items():
                rounds[name].append(run(_first_token, shape, len(rounds[name])))
        for name, run in sides.items():
            found[name][_label("First token", *shape)] = rounds[name]
            if shape in DECODES:
                found[name][_label("Decode step", *shape)] = run(_decode_steps, shape, len(rounds[name]) - 1)
    return {
        name: dict(sorted(rows.items(), key=lambda row: row[0].startswith("First"))) for name, rows in found.items()
    }


def are_enough(rounds: list[float]) -> bool:
    """A row that waits for the host varies by more than the sides differ, so it goes on until its mean is known."""
    if len(rounds) < 2 or (len(rounds) < _USUAL_ROUNDS and sum(rounds) < _MS_A_ROW):
        return False
    error = statistics.stdev(rounds) / len(rounds) ** 0.5 / statistics.mean(rounds)
    return bool(error <= _STANDARD_ERROR) or sum(rounds) >= _MS_A_NOISY_ROW


def _first_token(engine: Engine, shape: tuple[int, int], number: int) -> float:
    if number == 0:
        engine.flush_cache()
    return _time(engine, _prompts(*shape, number), 1)


def _decode_steps(engine: Engine, shape: tuple[int, int], last_round: int) -> list[float]:
    """The prefix cache holds that round's prompts, so the steps are all that differs."""
    prompts = _prompts(*shape, last_round)
    engine.generate(prompts, _FEW_STEPS)
    few = statistics.median(_time(engine, prompts, _FEW_STEPS) for _ in range(3))
    return [(_time(engine, prompts, _MANY_STEPS) - few) / (_MANY_STEPS - _FEW_STEPS) for _ in range(2)]


def _time(engine: Engine, prompts: Prompts, tokens: int) -> float:
    time.sleep(0.02)  # an overlapped scheduler runs a step past the last request
    start = time.perf_counter()
    engine.generate(prompts, tokens)
    return (time.perf_counter() - start) * 1e3


def _label(kind: str, requests: int, tokens: int) -> str:
    return f"{kind}, {requests} x {f'{tokens // K}K' if tokens >= K else tokens}"


def _prompts(requests: int, tokens: int, seed: object) -> Prompts:
    generator = random.Random(f"{requests} {tokens} {seed}")
    return [[*generator.choices(range(VOCABULARY), k=tokens - 1), FORCED] for _ in range(requests)]
