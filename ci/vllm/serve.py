"""Starts vLLM's engine on a checkpoint from `checkpoint.py`, and writes what it generates.

python -m ci.vllm.serve CHECKPOINT RESULT.json [JSON of further engine arguments]
"""

import json
import sys
from pathlib import Path

import psutil

DEFAULTS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "max_num_seqs": 4,
    "max_num_batched_tokens": 72,  # so a prompt is cut, and its chunks share steps with decodes
    "kv_cache_memory_bytes": 8 << 20,
    "disable_log_stats": False,
}


def main(checkpoint: Path, result: Path, arguments: dict[str, object]) -> None:
    from vllm import LLM, SamplingParams

    expected = json.loads((checkpoint / "expected.json").read_text())
    llm = LLM(str(checkpoint), **DEFAULTS | arguments)
    prompts = [{"prompt_token_ids": prompt} for prompt in expected["prompts"]]
    sampling = SamplingParams(temperature=0, max_tokens=len(expected["outputs"][0]), detokenize=False)
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    drafts = sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:spec_decode_num_drafts")
    (again,) = llm.generate(prompts[-1], SamplingParams(temperature=0, max_tokens=2, detokenize=False), use_tqdm=False)
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    found = {
        "outputs": [list(output.outputs[0].token_ids) for output in outputs],
        "verify_steps": drafts,
        "again": list(again.outputs[0].token_ids),
        "cached": again.num_cached_tokens,
        "addresses": sorted({each.laddr.ip for process in family for each in process.net_connections()}),
    }
    result.write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]) if len(sys.argv) > 3 else {})
