"""Starts vLLM's engine on a checkpoint from `checkpoint.py`, and writes what it generates.

python -m ci.vllm.serve CHECKPOINT RESULT.json [JSON of further engine arguments]
"""

import json
import sys
from pathlib import Path

import psutil
import torch

DEFAULTS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "max_num_seqs": 4,
    "max_num_batched_tokens": 72,  # so a prompt is cut, and its chunks share steps with decodes
    "kv_cache_memory_bytes": 8 << 20,
    "disable_log_stats": False,
    "max_logprobs": -1,
}
# Within top-k, so they attend densely. On a GPU the last is cut, and its rest has a context.
SHORT_LENS = (21, 30, 31) if torch.cuda.is_available() else (21,)
LONE_LEN = 13  # too few to be split for overlap


def main(checkpoint: Path, result: Path, arguments: dict[str, object]) -> None:
    from vllm import LLM, SamplingParams

    expected = json.loads((checkpoint / "expected.json").read_text())
    llm = LLM(str(checkpoint), **DEFAULTS | arguments)
    prompts = [{"prompt_token_ids": prompt} for prompt in expected["prompts"]]
    sampling = SamplingParams(temperature=0, max_tokens=len(expected["outputs"][0]), detokenize=False)
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    drafts = sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:spec_decode_num_drafts")
    (again,) = llm.generate(prompts[-1], SamplingParams(temperature=0, max_tokens=2, detokenize=False), use_tqdm=False)
    long = expected["prompts"][-1]
    mixed = [long[: again.num_cached_tokens + 3], *(long[-length:] for length in SHORT_LENS)]
    sampling = SamplingParams(temperature=0, max_tokens=1, detokenize=False, logprobs=-1)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in mixed], sampling, use_tqdm=False)
    print("a short prompt alone", flush=True)
    mixed.append(long[-LONE_LEN:])
    results += llm.generate({"prompt_token_ids": mixed[-1]}, sampling, use_tqdm=False)
    odds = [[entry.logprob for _, entry in sorted(result.outputs[0].logprobs[0].items())] for result in results]
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    found = {
        "outputs": [list(output.outputs[0].token_ids) for output in outputs],
        "verify_steps": drafts,
        "again": list(again.outputs[0].token_ids),
        "cached": again.num_cached_tokens,
        "mixed": list(zip(mixed, odds, strict=True)),
        "addresses": sorted({each.laddr.ip for process in family for each in process.net_connections()}),
    }
    result.write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]) if len(sys.argv) > 3 else {})
