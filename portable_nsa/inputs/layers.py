"""Reads a checkpoint's layers: each one's geometry, and whose rows, keys, picks and candidate blocks it uses."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InputError
from . import arguments, pretrained
from .pretrained import count, listed, name_of, section

Model = Mapping[str, Any]
Reading = tuple[dict[str, Any] | None, dict[str, int | None]]  # the arguments of `Config`, and the others of `Layer`

_MOST_LAYERS = 1 << 12
_V4_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_OTHER_ATTENTION = ("linear_attention", "full_attention")
_WINDOW_SIZES = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")


def read(source: Any) -> list[Reading]:
    model = pretrained.text_model(source)
    longcat = name_of(model).startswith("longcat")  # each of its blocks has two attention layers
    key = "num_layers" if longcat and "num_layers" in model else "num_hidden_layers"
    layers = arguments.integer(key, count(model, key), 1, _MOST_LAYERS) * (2 if key == "num_layers" else 1)
    return list((_compressed_layers if pretrained.is_compressed(model) else _latent_layers)(model, layers))


def _latent_layers(model: Model, layers: int) -> Iterator[Reading]:
    """DeepSeek-V3.2's family."""
    usual, without_rope = pretrained.geometry(model), (pretrained.without_rope(model) or ("", set()))[1]
    geometries: dict[int, dict[str, Any]] = {}  # of the layers that store rows
    selector = None
    readings = zip(_kinds(model, layers), _selecting(model, layers), _row_sources(model, layers), strict=True)
    for index, (kind, selects, rows) in enumerate(readings):
        if kind == "sliding_attention":
            yield _window_geometry(model, index), {"rows": index}
        elif kind in _OTHER_ATTENTION:
            yield None, {}
        else:
            geometry = usual | ({"rope_dim": 0} if index in without_rope else {})
            if rows == index:
                geometries[index] = geometry
            if geometries.get(rows) != geometry:
                raise InputError(
                    f"kv_source_layers: expected layer {index} to name itself, or an earlier one that stores rows "
                    f"like its own, got {rows}"
                )
            selector = index if selects else _earlier(selector, index, "picks")
            yield geometry, {"rows": rows, "keys": index if selects else None, "picks": selector}


def _kinds(model: Model, layers: int) -> list[str]:
    if model.get("dsa_layers") is not None:  # Kimi counts from 1
        indexed = _layer_ids(model, "dsa_layers")
        return ["indexed_attention" if index + 1 in indexed else "linear_attention" for index in range(layers)]
    if model.get("layer_types") is None:
        if name_of(model).startswith(("glm5_next", "dots3_note")):
            raise InputError(f"layer_types: missing, though {name_of(model)} has layers of several kinds")
        return ["indexed_attention"] * layers
    kinds = _per_layer(
        model, "layer_types", layers, (*pretrained.INDEXED_LAYERS, *_OTHER_ATTENTION, "sliding_attention")
    )
    # Checkpoints from before the indexed kind had a name call it full attention.
    renamed = model.get("use_dsa") is not False and not set(kinds) & set(pretrained.INDEXED_LAYERS)
    return ["indexed_attention" if renamed and kind == "full_attention" else kind for kind in kinds]


def _selecting(model: Model, layers: int) -> list[bool]:
    """By the first of four spellings that the model uses."""
    if model.get("indexer_types") is not None:
        return [kind == "full" for kind in _per_layer(model, "indexer_types", layers, ("full", "shared"))]
    if (factor := count(model, "cli_factor", default=1)) > 1:
        return [index % factor == 0 for index in range(layers)]
    if (pattern := model.get("index_topk_pattern")) is not None:
        spelt = {"index_topk_pattern": list(pattern) if isinstance(pattern, str) else pattern}
        kinds = _per_layer(spelt, "index_topk_pattern", layers, ("F", "S", "full", "shared"))
        return [kind in ("F", "full") for kind in kinds]
    period, offset = count(model, "index_topk_freq", default=1), count(model, "index_skip_topk_offset", 0, default=2)
    return [max(index - offset + 1, 0) % period == 0 for index in range(layers)]


def _row_sources(model: Model, layers: int) -> list[int]:
    sharing = section(model, "kv_sharing_config") or section(model, "kv_sharing")
    if sharing and model.get("kv_source_layers") is None:
        parts = str(sharing.get("source_layers_str")).split(",")
        model = {"kv_source_layers": [int(part) if part.strip().isdecimal() else part for part in parts]}
    if model.get("kv_source_layers") is None:
        return list(range(layers))
    return [arguments.integer("kv_source_layers", each, 0) for each in _per_layer(model, "kv_source_layers", layers)]


def _window_geometry(model: Model, index: int) -> dict[str, Any]:
    """A window layer may have sizes of its own."""
    by_layer = {str(key).lstrip("0") or "0": sizes for key, sizes in section(model, "per_layer_config").items()}
    own = {key: model[f"swa_{key}"] for key in _WINDOW_SIZES if model.get(f"swa_{key}") is not None}
    own |= section(by_layer, str(index))
    for key in ("rope_parameters", "rope_scaling"):
        if "sliding_attention" in section(model, key):
            own[key] = model[key]["sliding_attention"]
    window = count(model, "sliding_window" if model.get("sliding_window") else "sliding_window_size")
    return pretrained.geometry({**model, **own}) | {"topk": 0, "pool": 1, "initial": 0, "local": 0, "window": window}


def _compressed_layers(model: Model, layers: int) -> Iterator[Reading]:
    """DeepSeek-V4's family. In V4 each layer makes all that it uses, and in V4.1 only the listed ones do."""
    kinds = _ratios(model, layers)
    dim = count(model, "head_dim")  # all of a row is both key and value, its rotary part too
    usual = pretrained.indexer(model) | {"latent_dim": dim, "rope_dim": 0, "scale": dim**-0.5}
    usual |= {"heads": count(model, "num_attention_heads"), "window": count(model, "sliding_window")}
    storing, selecting = _layer_ids(model, "kv_source_layer_ids"), _layer_ids(model, "index_source_layer_ids")
    blocks = count(model, "candidate_topk_blocks", 0, default=0)
    source = count(model, "candidate_source_layer_id", -1, default=-1) if blocks else -1
    rows = picks = None
    for index, (ratio, indexed) in enumerate(kinds):
        geometry = usual | {"stride": max(ratio, 1)} | ({} if indexed else {"topk": 0})
        if not indexed or not storing:
            own = index if indexed else None
            yield geometry | {"overlap": indexed}, {"rows": index, "keys": own, "picks": own}
            continue
        rows = index if index in storing else _earlier(rows, index, "rows")
        picks = index if index in selecting else _earlier(picks, index, "picks")
        limited = 0 <= source <= index
        makers = {rows, picks, *([source] if limited else [])}
        if any(kinds[maker] != kinds[index] for maker in makers) or (limited and source not in selecting):
            raise InputError(f"compress_ratios: layer {index} uses rows, picks or blocks that no layer like it makes")
        if limited:
            geometry |= {"blocks": blocks, "block_size": count(model, "candidate_block_size")}
        scoring = {"keys": rows, "blocks": source if limited else None} if picks == index else {}
        yield geometry, {"rows": rows, "picks": picks, **scoring}


def _ratios(model: Model, layers: int) -> list[tuple[int, bool]]:
    """For each layer, its tokens to a compressed row, or 0 if it has only a window, and whether it takes picks."""
    if model.get("compress_ratios") is None:  # as transformers spells them
        rates = _V4_RATES | dict(section(model, "compress_rates"))
        kinds = _per_layer(model, "layer_types", layers, ("sliding_attention", *_V4_RATES))
        return [(count(rates, kind, 2, default=0), kind == "compressed_sparse_attention") for kind in kinds]
    known = (0, 1, 2) if model.get("kv_source_layer_ids") else (0, 4, 128)
    return [(ratio, ratio in (1, 2, 4)) for ratio in _per_layer(model, "compress_ratios", layers, known)]


def _per_layer(model: Model, key: str, layers: int, known: tuple[Any, ...] = ()) -> list[Any]:
    """Entries past the model's layers are those of its draft layers."""
    values = listed(model, key)
    if len(values) < layers:
        raise InputError(f"{key}: expected an entry for each of {layers} layers, got {len(values)}")
    for value in values[:layers] if known else ():
        if type(value) not in (str, int) or value not in known:
            raise InputError(
                f"{key}: {arguments.describe(value)} is not implemented, only {', '.join(map(repr, known))}"
            )
    return values[:layers]


def _layer_ids(model: Model, key: str) -> set[int]:
    return {arguments.integer(key, index, 0) for index in listed(model, key)}


def _earlier(maker: int | None, index: int, what: str) -> int:
    if maker is None:
        raise InputError(f"layer {index} reuses the {what} of an earlier layer, but none makes any")
    return maker
