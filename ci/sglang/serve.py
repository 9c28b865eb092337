"""Starts SGLang's engine on a checkpoint from `checkpoint.py`, and writes what it generates.

python -m ci.sglang.serve CHECKPOINT RESULT.json [JSON of further engine arguments]
"""

import json
import sys
from pathlib import Path

import torch

from . import stand_ins  # SGLang's processes are spawned, so each imports this module again
from .checkpoint import NEW_TOKENS


def main(checkpoint: Path, result: Path, arguments: dict[str, object]) -> None:
    from sglang.srt.entrypoints.engine import Engine

    defaults = {
        "model_path": str(checkpoint),
        "host": "127.0.0.1",
        "disable_cuda_graph": not torch.cuda.is_available(),
        "skip_tokenizer_init": True,
        "max_total_tokens": 4096,
        "max_running_requests": 4,
        "chunked_prefill_size": 128,
        "mem_fraction_static": 0.85,
        "random_seed": 0,
        "log_level": "info",
        "decode_log_interval": 1,
    }
    prompts = json.loads((checkpoint / "expected.json").read_text())["prompts"]
    greedy = {"temperature": 0, "ignore_eos": True}
    limits = [*[NEW_TOKENS] * (len(prompts) - 1), None]  # only the context stops the last request
    engine = Engine(**(stand_ins.PLATFORM | defaults | arguments))
    try:
        # The second round finds its prompts in the radix cache.
        rounds = [
            engine.generate(input_ids=prompts, sampling_params=[greedy | {"max_new_tokens": n} for n in limits])
            for _ in range(2)
        ]
        result.write_text(json.dumps(rounds))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]) if len(sys.argv) > 3 else {})
