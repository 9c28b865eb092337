"""`python -m ci.sglang.run 1.0.1 [PYTEST ARGUMENTS]` tests the plugin in that release of SGLang, on the CPU."""

import sys

from .. import packages

NEED_TORCH = "compressed-tensors==0.18.0", "xgrammar==0.2.9"

if __name__ == "__main__":
    sys.exit(packages.run_engine_tests("sglang", NEED_TORCH, *sys.argv[1:]))
