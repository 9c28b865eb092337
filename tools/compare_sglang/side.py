"""One engine of a comparison: `python -m tools.compare_sglang.side ARGUMENTS_JSON FOLDER`.

It writes outputs.json once it is warm, waits for a line on stdin, and then writes timings.json.
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from .models import VOCABULARY, draw_weights, share_weights

K = 1024
# Requests, and the tokens of each.
PREFILLS = (1, 128), (1, K), (1, 2 * K), (1, 4 * K), (8, K), (32, 2 * K), (1, 8 * K), (1, 32 * K)
DECODES = (1, 32 * K), (32, 2 * K)
ARGUMENTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "host": "127.0.0.1",
    "random_seed": 0,
    "log_level": "info",
    "max_running_requests": 32,
    "max_total_tokens": 76 * K,
    "mem_fraction_static": 0.85,
    # Only the sizes in use, since each takes seconds to capture at this depth.
    "cuda_graph_bs_decode": [1, 32],
    "cuda_graph_bs_prefill": [128, K, 2 * K],
}
_FORCED, _WATCHED = 0, range(1, 513)  # both sides are made to continue alike, and report the odds of other tokens
_FEW_STEPS, _MANY_STEPS = 8, 136
_SECONDS_A_ROW, _LEAST_ROUNDS, _MOST_ROUNDS = 0.7, 2, 11


def label(kind: str, requests: int, tokens: int) -> str:
    return f"{kind}, {requests} x {f'{tokens // K}K' if tokens >= K else tokens}"


class Client:
    """Every side draws the same prompts, since it makes the same calls."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def outputs(self) -> dict[str, list[list[list[float]]]]:
        """For each shape, two requests' log-probabilities at three steps. The two differ only in their context."""
        found = {}
        for requests, tokens in PREFILLS:
            pair = _prompts(max(2, requests), tokens, "outputs")
            batches = [pair] if requests > 1 else [pair[:1], pair[1:]]
            found[label("Prompts", requests, tokens)] = [each for batch in batches for each in self._odds(batch)][:2]
        prompts = _prompts(8, K, "cached")
        self._generate([prompt[: K // 2] for prompt in prompts], 1)
        return found | {label("Prompts half in the cache", 8, K): self._odds(prompts)[:2]}

    def timings(self) -> dict[str, list[float]]:
        """Milliseconds, for each round."""
        found = {}
        for shape in PREFILLS:
            self._engine.flush_cache()
            rounds: list[float] = []
            while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(rounds) < 1e3 * _SECONDS_A_ROW):
                rounds.append(self._time(prompts := _prompts(*shape, len(rounds)), 1))
            found[label("First token", *shape)] = rounds
            if shape in DECODES:  # the radix cache holds the last round's prompts, so the steps are all that differs
                self._generate(prompts, _FEW_STEPS)
                few = statistics.median(self._time(prompts, _FEW_STEPS) for _ in range(3))
                extra = _MANY_STEPS - _FEW_STEPS
                found[label("Decode step", *shape)] = [(self._time(prompts, _MANY_STEPS) - few) / extra for _ in "ab"]
        return dict(sorted(found.items(), key=lambda row: row[0].startswith("First")))

    def _odds(self, prompts: list[list[int]]) -> list[list[list[float]]]:
        watch = {"return_logprob": True, "token_ids_logprob": [list(_WATCHED)] * len(prompts)}
        results = self._generate(prompts, 3, {"logit_bias": {str(_FORCED): 20.0}}, **watch)
        steps = (result["meta_info"]["output_token_ids_logprobs"] for result in results)
        return [[[entry[0] for entry in step] for step in request] for request in steps]

    def _time(self, prompts: list[list[int]], tokens: int) -> float:
        time.sleep(0.02)  # the overlapped scheduler runs a step past the last request
        start = time.perf_counter()
        self._generate(prompts, tokens)
        return (time.perf_counter() - start) * 1e3

    def _generate(self, prompts: list[list[int]], tokens: int, sampling: Any = None, **options: Any) -> Any:
        greedy = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens} | (sampling or {})
        return self._engine.generate(input_ids=prompts, sampling_params=greedy, **options)


def _prompts(requests: int, tokens: int, seed: object) -> list[list[int]]:
    generator = random.Random(f"{requests} {tokens} {seed}")
    return [[*generator.choices(range(VOCABULARY), k=tokens - 1), _FORCED] for _ in range(requests)]


def _scheduler(*args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader
    from sglang.srt.models.deepseek_v2 import DeepseekV2DecoderLayer

    build, earlier = DeepseekV2DecoderLayer.__init__, dict[int, Any]()

    def build_shared(layer: Any, *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        share_weights(layer, layer.layer_id, earlier)

    DeepseekV2DecoderLayer.__init__ = build_shared
    loader.initialize_dummy_weights = draw_weights
    run_scheduler_process(*args, **kwargs)


def _publish(path: Path, result: object) -> None:
    path.with_suffix(".part").write_text(json.dumps(result))
    path.with_suffix(".part").rename(path)


def main(arguments: str, folder: str) -> None:
    from sglang.srt.entrypoints.engine import Engine

    Engine.run_scheduler_process_func = staticmethod(_scheduler)
    engine = Engine(**ARGUMENTS | json.loads(arguments))
    try:
        client = Client(engine)
        _publish(Path(folder, "outputs.json"), client.outputs())
        if sys.stdin.readline():
            _publish(Path(folder, "timings.json"), client.timings())
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
