"""Reads attention's geometry from a checkpoint's configuration."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import arguments
from .errors import InputError

_MOST_BYTES = 64 << 20  # far more than any config.json, and less than a file of weights
_LARGEST = 1 << 24  # of any size or factor


def geometry(source: Any) -> dict[str, Any]:
    """The arguments of `Config` for the whole model."""
    model = _settings(source)
    if "index_topk" not in model and isinstance(model.get("text_config"), Mapping):
        model = model["text_config"]
    _refuse_other_indexers(model)
    rope_dim = _count(model, "qk_rope_head_dim", least=0)
    return {
        "heads": _count(model, "num_attention_heads"),
        "index_heads": _count(model, "index_n_heads"),
        "scale": _yarn_gain(model) ** 2 / math.sqrt(_count(model, "qk_nope_head_dim") + rope_dim),
        "topk": _count(model, "index_topk"),
        "latent_dim": _count(model, "kv_lora_rank"),
        "rope_dim": rope_dim,
        "index_dim": _count(model, "index_head_dim"),
    }


def _settings(source: Any) -> Mapping[str, Any]:
    if isinstance(source, str | os.PathLike):
        return _read(Path(os.path.expanduser(source)))
    settings = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(settings, Mapping):
        raise InputError(
            f"source: expected a folder, a config.json, a dict or a model's config, got {arguments.describe(source)}"
        )
    return settings


def _read(path: Path) -> Mapping[str, Any]:
    try:
        if path.is_dir():
            path /= "config.json"
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES)
        if len(text) == _MOST_BYTES:
            raise ValueError(f"it is too large for a config.json, at {_MOST_BYTES >> 20} MiB or more")
        settings = json.loads(text)  # given bytes, json detects a BOM and UTF-16 itself
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path}: expected a JSON object, got {arguments.describe(settings)}")
    return settings


def _refuse_other_indexers(model: Mapping[str, Any]) -> None:
    name = model.get("model_type") or "this model"
    if str(name).startswith("deepseek_v4") or model.get("compress_ratios"):
        raise InputError(f"{name}: DeepSeek-V4's compressed attention is another operator, and is not implemented")
    if model.get("index_kpool") not in (None, 0, 1):
        raise InputError(f"{name}: pooled index keys (index_kpool={model['index_kpool']}) are not implemented")
    if model.get("index_topk") is None:
        raise InputError(f"{name} has no indexer (no index_topk), so it does not use DeepSeek Sparse Attention")


def _count(model: Mapping[str, Any], key: str, least: int = 1) -> int:
    if key not in model:
        raise InputError(f"{key}: missing from the model's config")
    value = model[key]
    number = int(value) if isinstance(value, float) and value.is_integer() else value
    return arguments.integer(key, number, least, _LARGEST)


def _yarn_gain(model: Mapping[str, Any]) -> float:
    """YaRN's factor on queries and on keys. As in transformers, the older spelling wins where both are set."""
    key = "rope_scaling" if model.get("rope_scaling") else "rope_parameters"
    rope = model.get(key) or {}
    if not isinstance(rope, Mapping):
        raise InputError(f"{key}: expected an object, got {arguments.describe(rope)}")
    kind = rope.get("rope_type") or rope.get("type")
    if kind == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    if kind is None:  # engines disagree on whether such a block is YaRN, and the scale depends on it
        raise InputError(f"{key}.rope_type: missing, though mscale_all_dim is set. Set it to 'yarn' or 'default'")
    for field in ("factor", "mscale_all_dim"):
        value = rope.get(field)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _LARGEST:
            raise InputError(
                f"{key}.{field}: expected a positive number up to {_LARGEST}, got {arguments.describe(value)}"
            )
    return 1.0 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1.0))
