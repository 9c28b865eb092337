"""Reads attention's geometry from a checkpoint's configuration."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import arguments

_MOST_BYTES = 64 << 20  # far more than any config.json, and less than a file of weights
_LARGEST = 1 << 24  # of any size or factor
_TEXT_MODELS = ("text_config", "llm_config", "language_config")

# Beside the sizes, these say which layers select, and how the model makes the queries and keys that it hands over.
_INDEXER_KEYS = {
    *("index_topk", "index_n_heads", "index_num_heads", "index_head_dim", "index_init_tokens", "index_local_tokens"),
    *("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset", "dsa_layers"),
    *("index_share_for_mtp_iteration", "indexer_rope_interleave", "index_rope_dim", "index_apply_hadamard"),
    *("index_k_norm_type", "index_k_norm_eps", "index_k_norm_fp32", "index_bf16_head_gate", "indexer_ssmax_scaling"),
    *("index_source_layer_ids", "index_kpool", "index_kpool_compress", "index_kpool_always_select_tail"),
    *("use_compressed_indexer", "compressed_indexer_compress_ratio", "compressed_indexer_group_topk"),
    *("compressed_indexer_num_attention_heads", "compressed_indexer_head_dim", "compressed_indexer_candidate_topk"),
    *("compressed_indexer_reuse_fine_indexer", "compressed_indexer_skip_fine_select", "compressed_indexer_key_pooling"),
}
# Each is refused unless it is off.
_FEATURES = {
    "attn_logit_softcapping": "capped logits",
    "attention_multiplier": "a scale of its own",
    "query_pre_attn_scalar": "a scale of its own",
    "softmax_scale": "a scale of its own",
}
# With pooled keys, these must be absent or have this value.
_KPOOL_VARIANT = {"index_kpool_compress": True, "index_kpool_always_select_tail": True}
_COMPRESSED_INDEXER_VARIANT = {
    "compressed_indexer_skip_fine_select": True,
    "compressed_indexer_reuse_fine_indexer": False,
    "compressed_indexer_key_pooling": "gated",
}
INDEXED_LAYERS = ("indexed_attention", "deepseek_sparse_attention", "sparse_attention", "sparse")

_ROPE_TYPES = ("default", "yarn", "deepseek_yarn", "linear", "dynamic", "llama3", "longrope")
_YARN_SWITCHES = ("apply_yarn_scaling", "apply_scale")
# Those of the first line can bear on the scale. The others shape only the rotation, which the model applies.
_ROPE_KEYS = {
    *("rope_type", "type", "factor", "mscale_all_dim", "attention_factor", *_YARN_SWITCHES),
    *("rope_theta", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "truncate"),
    *("partial_rotary_factor", "extrapolation_factor", "attn_factor", "mrope_section", "mrope_interleaved"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
}


def one_geometry(source: Any) -> dict[str, Any]:
    """The arguments of the one `Config` that describes every layer that selects."""
    model = text_model(source)
    if reason := _why_no_one_geometry(model):
        raise InputError(f"{name_of(model)}: {reason}, so no one Config describes it. Use Config.layers")
    return geometry(model)


def needs_layers(source: Any) -> bool:
    return _why_no_one_geometry(text_model(source)) is not None


def _why_no_one_geometry(model: Mapping[str, Any]) -> str | None:
    if is_compressed(model):
        return "its layers compress their rows by different ratios (compress_ratios)"
    if (without := without_rope(model)) and model.get("qk_rope_head_dim"):
        return f"{without[0]} leaves some layers without RoPE"
    if model.get("indexer_ssmax_scaling"):
        return "indexer_ssmax_scaling asks for SSMax, which each layer must apply to its own index queries"
    return None


def text_model(source: Any) -> Mapping[str, Any]:
    return _text_model(_settings(source))


def geometry(model: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Config` for a layer of multi-head latent attention that selects."""
    windowed = model.get("sliding_window") and model.get("use_sliding_window") is not False
    if windowed and "sliding_attention" not in listed(model, "layer_types") and not _keeps_windows_apart(model):
        raise InputError(f"{name_of(model)}: not implemented: sliding_window asks for a window in layers that select")
    rope_dim = count(model, "qk_rope_head_dim", least=0)
    return {
        "heads": count(model, "num_attention_heads"),
        "scale": _yarn_gain(model) ** 2 / math.sqrt(count(model, "qk_nope_head_dim") + rope_dim),
        "latent_dim": count(model, "kv_lora_rank"),
        "rope_dim": rope_dim,
        **indexer(model),
    }


def indexer(model: Mapping[str, Any]) -> dict[str, Any]:
    """Checkpoints count `index_topk` in rows, forced ones included. `Config.topk` counts the keys that are scored."""
    sizes = {"index_heads": count(model, "index_n_heads"), "index_dim": count(model, "index_head_dim")}
    budget, pool = count(model, "index_topk"), count(model, "index_kpool", 0, default=1) or 1
    initial, local = (count(model, key, 0, default=0) for key in ("index_init_tokens", "index_local_tokens"))
    asked = {"index_kpool": pool > 1, "use_compressed_indexer": model.get("use_compressed_indexer")}
    asked["index_init_tokens" if initial else "index_local_tokens"] = initial + local
    if sum(map(bool, asked.values())) > 1:
        raise InputError(f"{name_of(model)}: not implemented: {' with '.join(key for key in asked if asked[key])}")
    if model.get("use_compressed_indexer"):
        _refuse_variants(model, _COMPRESSED_INDEXER_VARIANT)
        keys = ("compress_ratio", "group_topk", "num_attention_heads", "head_dim")
        defaults = 4, budget // 4, *sizes.values()
        pool, groups, heads, dim = (
            count(model, f"compressed_indexer_{key}", default=default)
            for key, default in zip(keys, defaults, strict=True)
        )
        # The token's own group is always taken, out of the budget.
        return {"index_heads": heads, "index_dim": dim, "topk": groups - 1, "pool": pool, "local": 1}
    if pool > 1:
        _refuse_variants(model, _KPOOL_VARIANT)
    if budget % pool:
        raise InputError(f"index_topk: expected a multiple of index_kpool={pool}, got {budget}")
    if budget <= initial + local:
        raise InputError(f"index_topk: expected more than index_init_tokens and index_local_tokens take, got {budget}")
    return sizes | {"topk": (budget - initial - local) // pool, "pool": pool, "initial": initial, "local": local}


def is_compressed(model: Mapping[str, Any]) -> bool:
    """Whether it is of DeepSeek-V4's family."""
    return name_of(model).startswith("deepseek_v4") or bool(model.get("compress_ratios"))


def _keeps_windows_apart(model: Mapping[str, Any]) -> bool:
    """Whether its `sliding_window` is only for the layers that `layer_types` says, even if it names none."""
    return name_of(model).startswith(("dots3_note", "hy_v4_flash"))


def without_rope(model: Mapping[str, Any]) -> tuple[str, set[int]] | None:
    """The key that leaves layers without RoPE, and those layers."""
    for key, flag in (("no_rope_layers", 0), ("nope_layer_flags", 1)):
        if found := {index for index, value in enumerate(listed(model, key)) if value == flag}:
            return key, found
    return None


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


def _text_model(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, with the indexer's among them. Each level on the way is checked."""
    model = _with_dsa_config(settings)
    _refuse_other_operators(model)
    inner = next((key for key in _TEXT_MODELS if isinstance(model.get(key), Mapping)), None)
    if inner and (model.get("index_topk") is None or not model.keys() & {"kv_lora_rank", "head_dim"}):
        beside = {key: value for key, value in model.items() if key in _INDEXER_KEYS and value is not None}
        return _text_model({"model_type": model.get("model_type"), **beside, **model[inner]})
    if model.get("index_topk") is not None:
        return model
    for key, value in model.items():
        if isinstance(value, Mapping) and value.keys() & {"index_topk", "dsa_config", *_TEXT_MODELS}:
            raise InputError(f"{key}: an indexer is not looked for here. If this is the model, pass it as the source")
    if given := sorted(key for key in _INDEXER_KEYS if model.get(key) is not None):
        raise InputError(f"{name_of(model)} has no indexer (no index_topk), though it sets {', '.join(given)}")
    raise InputError(f"{name_of(model)} has no indexer (no index_topk), so it does not use DeepSeek Sparse Attention")


def _with_dsa_config(model: Mapping[str, Any]) -> Mapping[str, Any]:
    """Kimi keeps the indexer's settings in a block of their own, and has another name for its heads."""
    inner = section(model, "dsa_config")
    _refuse_unknown(inner, (key for key in inner if not _is_known(key)), "dsa_config.")
    merged = dict(model)
    for key, value in [*inner.items(), ("index_n_heads", inner.get("index_num_heads", model.get("index_num_heads")))]:
        if value is not None:
            if merged.get(key) not in (None, value):
                raise InputError(f"{key}: given twice, as {merged[key]!r} and as {value!r}")
            merged[key] = value
    return merged


def _refuse_other_operators(model: Mapping[str, Any]) -> None:
    name = name_of(model)
    if asked := [f"{key} asks for {feature}" for key, feature in _FEATURES.items() if model.get(key)]:
        raise InputError(f"{name}: not implemented: {'; '.join(asked)}")
    of_indexer = (key for key in model if str(key).startswith("index_") or "indexer" in str(key))
    _refuse_unknown(model, (key for key in of_indexer if not _is_known(key)))


def _refuse_variants(model: Mapping[str, Any], implemented: Mapping[str, Any]) -> None:
    for key, value in implemented.items():
        if model.get(key) not in (None, value):
            raise InputError(f"{name_of(model)}: {key}={model[key]!r} is not implemented, only {value!r}")


def _is_known(key: object) -> bool:
    return key in _INDEXER_KEYS or key in _FEATURES


def _refuse_unknown(block: Mapping[str, Any], keys: Iterable[str], prefix: str = "") -> None:
    if names := [f"{prefix}{key}" for key in keys if block[key] is not None]:
        raise InputError(
            f"{', '.join(names)}: unknown, and may change what attention computes. "
            "If it does not, pass the config as a dict without it"
        )


def name_of(model: Mapping[str, Any]) -> str:
    return str(model.get("model_type") or "this model")


def section(model: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    inner = model.get(key) or {}
    if not isinstance(inner, Mapping):
        raise InputError(f"{key}: expected an object, got {arguments.describe(inner)}")
    return inner


def listed(model: Mapping[str, Any], key: str) -> list[Any]:
    values = model.get(key) or []
    if not isinstance(values, list | tuple):
        raise InputError(f"{key}: expected a list, got {arguments.describe(values)}")
    return list(values)


def count(model: Mapping[str, Any], key: str, least: int = 1, default: int | None = None) -> int:
    if default is not None and model.get(key) is None:
        return default
    if key not in model:
        raise InputError(f"{key}: missing from the model's config")
    value = model[key]
    number = int(value) if isinstance(value, float) and value.is_integer() else value
    return arguments.integer(key, number, least, _LARGEST)


def _rope(model: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    rope = section(model, key)
    if kind := next((kind for kind in INDEXED_LAYERS if kind in rope), None):  # a block for each kind of layer
        rope = section(rope, kind)
    _refuse_unknown(rope, (field for field in rope if field not in _ROPE_KEYS), f"{key}.")
    for field in ("rope_type", "type"):
        if rope.get(field) is not None:
            arguments.one_of(f"{key}.{field}", rope[field], _ROPE_TYPES)
    return rope


def _yarn_gain(model: Mapping[str, Any]) -> float:
    """YaRN's factor on queries and on keys. As in transformers, the older spelling wins where both are set."""
    older, newer = _rope(model, "rope_scaling"), _rope(model, "rope_parameters")
    key, rope = ("rope_scaling", older) if older else ("rope_parameters", newer)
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
    gain = 1.0 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1.0))
    disputed = [field for field in _YARN_SWITCHES if rope.get(field, True) is not True]
    disputed += ["attention_factor"] if rope.get("attention_factor") is not None else []
    if disputed and gain != 1:
        raise InputError(
            f"{key}.{disputed[0]}: engines disagree on whether it cancels mscale_all_dim, which multiplies the scale "
            f"by {gain**2:.6g}. Pass the config as a dict without one of the two, or give Config your model's scale"
        )
    return gain
