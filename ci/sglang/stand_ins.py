"""Lets SGLang start where its GPU packages are missing. Import it before SGLang, in every process.

None of this touches the plugin, attention, the pools or the scheduler. A stand-in imports, and raises if called.
"""

import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import types

import torch

from . import linear_layers

# Without SGLANG_HOST_IP, SGLang finds its address by routing to a public one.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(SGLANG_PYSPY_DUMP_BEFORE_CRASH="0", SGLANG_CUDA_COREDUMP_BEFORE_CRASH="0")  # a minute's wait

IS_OLD = importlib.metadata.version("sglang").startswith("0.")
# Arguments for SGLang. It picks the `dsa` backend by itself on a GPU only.
PLATFORM = {"device": "cuda"} if torch.cuda.is_available() else {"device": "cpu", "attention_backend": "dsa"}


class _Absent(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args: object, **kwargs: object) -> bool:
        if cls.__name__.endswith("._do_native_uint8_resize_on_cpu"):  # transformers asks torchvision, as it is imported
            return False
        raise RuntimeError(f"{cls.__name__} is a stand-in, but was called")


class _AbsentModule(types.ModuleType):
    __version__ = "0.28.0"
    __getattr__ = _Absent.__getattr__


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _AbsentModule(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def stand_in_for(*packages: str) -> None:
    """Those that are installed stay."""
    sys.meta_path.insert(0, _Finder({name for name in packages if importlib.util.find_spec(name) is None}))


def _allow_registering_again() -> None:
    """0.5.17 registers configs that this transformers already has."""
    from transformers import AutoConfig

    register = AutoConfig.register
    AutoConfig.register = staticmethod(lambda name, config, exist_ok=True: register(name, config, exist_ok=True))


def _prepare_gpu() -> None:
    """SGLang's compiled operations are needed, but not the libraries behind its own attention."""
    import sgl_kernel  # noqa: F401  first, or it would take the stand-in for FlashInfer and call it

    if importlib.util.find_spec("flashinfer") is None:
        os.environ.update(SGLANG_IS_FLASHINFER_AVAILABLE="false", SGLANG_ENABLE_JIT_DEEPGEMM="0")
    stand_in_for("flashinfer", "flash_attn", "cutlass")


def _prepare_cpu() -> None:
    os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")
    sys.modules["vllm._custom_ops"] = _AbsentModule("vllm._custom_ops")  # RoPE imports it on an unknown platform
    torch.cuda.get_device_capability = lambda *args: (9, 0)  # SGLang takes DSA's defaults from it
    torch.cuda.synchronize = lambda *args, **kwargs: None
    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt.distributed import parallel_state
    from sglang.srt.speculative import eagle_utils

    parallel_state._is_cpu = True  # selects torch's own collectives
    for module in (cache_locs, spec_tree, eagle_utils):
        module._is_xpu = True  # selects SGLang's Triton kernels over its compiled ones
    if not IS_OLD:
        linear_layers.prepare()


stand_in_for("torchvision")  # before transformers looks for it
_allow_registering_again()
if torch.cuda.is_available():
    _prepare_gpu()
else:
    _prepare_cpu()
