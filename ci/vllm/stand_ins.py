"""Two plugins of the tests' own. They choose a platform and a vendor's model code, and keep vLLM on loopback."""

import importlib
import os
import socket

VENDOR = "TEST_VLLM_VENDOR"  # "nvidia" or "amd"


def platform():
    return "ci.vllm.cpu_platform.WheelOnCpu"


def register():
    from vllm.model_executor.models import registry
    from vllm.models import deepseek_v32
    from vllm.utils import network_utils

    network_utils._get_open_port = _port_on_loopback
    registry._run_in_subprocess = lambda inspect: inspect()  # there is no GPU to keep untouched
    # As vLLM chooses on that vendor's cards.
    code = f"{deepseek_v32.__name__}.{os.environ[VENDOR]}"
    deepseek_v32.DeepseekV32ForCausalLM = importlib.import_module(f"{code}.model").DeepseekV32ForCausalLM
    deepseek_v32.DeepseekV32MTP = importlib.import_module(f"{code}.mtp").DeepseekV32MTP


def _port_on_loopback(*args, **kwargs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
