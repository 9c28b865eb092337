"""What the plugin does in every process of vLLM. The models are registered by name, so only workers import them."""

import functools
from collections.abc import Iterator
from typing import Any

from vllm import ModelRegistry
from vllm.config import VllmConfig

from .. import plugins
from . import options

_MODELS = f"{__package__}.models"


def apply() -> None:
    original = VllmConfig.__post_init__
    if getattr(original, "__module__", None) == __name__:
        return

    @functools.wraps(original, assigned=("__name__", "__doc__"))
    def verify(config: Any) -> None:
        """Refuses in the front end, before any worker starts."""
        original(config)
        if config.model_config is not None:
            plugins.refuse([*options.objections(config), *_rivals()])

    VllmConfig.__post_init__ = verify
    for architecture in options.ARCHITECTURES:
        ModelRegistry.register_model(architecture, f"{_MODELS}:Target")
    ModelRegistry.register_model(options.DRAFT, f"{_MODELS}:Draft")


def _rivals() -> Iterator[str]:
    for architecture in (*options.ARCHITECTURES, options.DRAFT):
        if getattr(ModelRegistry.models[architecture], "module_name", None) != _MODELS:
            yield f"another plugin has registered its own {architecture}"
