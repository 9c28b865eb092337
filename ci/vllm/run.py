"""`python -m ci.vllm.run 0.36.0 [PYTEST ARGUMENTS]` tests the plugin in that release of vLLM, on the CPU."""

import sys

from .. import packages

NEED_TORCH = "compressed-tensors==0.20.1", "xgrammar==0.2.9"

if __name__ == "__main__":
    sys.exit(packages.run_engine_tests("vllm", NEED_TORCH, *sys.argv[1:]))
