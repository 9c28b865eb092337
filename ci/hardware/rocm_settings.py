"""The ROCm launch settings as a provider for an NVIDIA GPU, which adds what the emulator lacks: concurrency and graphs.

    DISABLE_MMA_V3=1 python -m portable_nsa conformance --kernels module:ci.hardware.rocm_settings

Tiles, splits and the number of programs are AMD's. A wave of 64 lanes becomes a warp of 32.
"""

import dataclasses

from portable_nsa.backends.rocm import tuned
from portable_nsa.devices.target import Target
from portable_nsa.kernels import provider
from portable_nsa.kernels.settings import Tiling
from portable_nsa.ops import Kernels

from .cards import CARDS


def load(target: Target) -> Kernels:
    amd = tuned.settings(CARDS["gfx950"])

    def attend(heads: int, latent_format: str) -> Tiling:
        return amd.attend(heads, latent_format)._replace(options={})

    return provider.build(
        dataclasses.replace(amd, score=lambda *key: amd.score(*key)._replace(options={}), attend=attend)
    )
