"""What the tests of the engines' switches share."""

import subprocess
import sys

GLM = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "num_attention_heads": 64,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "kv_lora_rank": 512,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
}


def needless_imports(engine):
    """What its plugin loads when switched off, beyond torch, the standard library and the library itself."""
    plugin = f"portable_nsa.integrations.{engine}"
    probe = (
        "import os, sys, torch; before = set(sys.modules); os.environ.pop('PORTABLE_NSA', None);"
        f"from {plugin} import register; register();"
        "os.environ['PORTABLE_NSA'] = '0'; register(); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout.split()
    assert plugin in loaded
    needed = {"portable_nsa", *sys.stdlib_module_names}
    return [name for name in loaded if name.partition(".")[0] not in needed or name.startswith(f"{plugin}.")]
