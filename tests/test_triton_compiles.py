"""The Triton kernels compile for sm_90, and not again as lengths change. `make matrix` covers the other cards."""

import dataclasses
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_sm_90_compiles_each_kernel_once_for_all_lengths_and_batch_sizes():
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    variants = json.loads(done.stdout)
    assert len(variants) >= 5, "plan, store, score, top-k and attend each launch a kernel"
    # Top-k and attention each have a variant for a batch that fills the card, and one for a batch that does not.
    # Top-k's second takes one launch, or two where rows are long enough to split.
    assert {name: count for name, count in variants.items() if count > 1} == {"_topk": 4, "_attend": 2}


def serve_many_batches():
    workload = WORKLOADS["3"]
    for requests in (1, 2, 15, 16, 17, 100):
        for context in (5, 64, 1024, 2049, 16 * 64 * 7, 100_001):
            steps.layer(dataclasses.replace(workload, contexts=(context,) * requests), "cuda")


if __name__ == "__main__":
    from ci.hardware import cards, steps
    from portable_nsa.bench.workloads import WORKLOADS

    print(json.dumps(Counter(kernel.name for kernel in steps.compiled(cards.CARDS["sm_90"], serve_many_batches))))
