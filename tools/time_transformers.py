"""Times a transformers model on a GPU, unmodified and then enabled, and prints the table of docs/transformers.md.

The model is two layers of DeepSeek-V3.2 with random weights: attention at its real size, beside a small MLP.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch
import transformers

from portable_nsa.integrations.transformers import enable

DECODE_STEPS = 32


def build() -> transformers.PreTrainedModel:
    config = transformers.DeepseekV32Config(num_hidden_layers=2, vocab_size=1024, intermediate_size=2048)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def measure(model: transformers.PreTrainedModel, context: int, chunk: int) -> str:
    ids = torch.randint(model.config.vocab_size, (1, context + DECODE_STEPS), device="cuda")
    cache = transformers.DynamicCache(config=model.config)
    torch.cuda.reset_peak_memory_stats()
    weights, start = torch.cuda.memory_allocated(), clock()
    for part in ids[:, :context].split(chunk, dim=1):
        model(part, past_key_values=cache, logits_to_keep=1)
    ends = [clock()]
    for part in ids[:, context:].split(1, dim=1):
        model(part, past_key_values=cache)
        ends.append(clock())
    prefill, decode = ends[0] - start, statistics.median(end - begin for begin, end in pairwise(ends))
    held, peak = (
        (size - weights) / 2**20 for size in (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
    )
    return f"{prefill * 1e3:,.0f} ms | {decode * 1e3:.2f} ms | {held:,.0f} MiB | {peak:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--chunk", type=int, default=1024, help="tokens in each call of the prefill")
    parser.add_argument("--format", choices=["plain", "fp8"], default="plain", help="of both caches")
    options = parser.parse_args()
    model = build()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("| Model | Prefill | Decode, a token | Cache | Peak above the weights |\n|---|---|---|---|---|")
    for name in ("Unmodified", "Enabled"):
        if name == "Enabled":
            enable(model, latent_format=options.format, index_format=options.format)
        measure(model, options.context, options.chunk)  # compiles, and fills the allocator's pool
        print(f"| {name} | {measure(model, options.context, options.chunk)} |", flush=True)


if __name__ == "__main__":
    main()
