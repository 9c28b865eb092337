"""A platform on which vLLM's CUDA wheel runs without its binaries. The stock CPU platform refuses sparse attention."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform


class WheelOnCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return Platform.get_device_communicator_cls()  # torch's own collectives

    @classmethod
    def check_and_update_config(cls, config):
        """Unlike the stock one, it leaves chunked prefill, prefix caching and async scheduling as on a GPU."""
        config.parallel_config.worker_cls = "ci.vllm.cpu_worker.Worker"
        config.compilation_config.cudagraph_capture_sizes = []

    @classmethod
    def update_block_size_for_backend(cls, config):
        Platform.update_block_size_for_backend.__func__(cls, config)
