"""The architectures that the plugin serves, and what sets each apart from DeepSeek-V3.2's in SGLang."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import portable_nsa as nsa

from .. import plugins


class Architecture(NamedTuple):
    served: tuple[str, ...] = ()  # keys of its config that ask for more than DeepSeek-V3.2's rules
    applied: tuple[str, ...] = ()  # keys that SGLang's model has dealt with before anything reaches the backend
    writes_rows: bool = False  # whether the model may store latent rows itself, with SGLang's own scales
    scaled_rows_on_rocm: bool = False  # where fp8 rows otherwise have no scales


HY4_FLASH = "HYV4FlashForConditionalGeneration"  # it has indexers of its own
_PLAIN, _KIMI = Architecture(), Architecture(writes_rows=True, scaled_rows_on_rocm=True)
ARCHITECTURES = {
    "DeepseekV32ForCausalLM": _PLAIN,
    "DeepseekV3ForCausalLM": _PLAIN,
    "GlmMoeDsaForCausalLM": _PLAIN,
    "Glm5NextForConditionalGeneration": Architecture(served=("index_kpool",)),
    "LongcatFlashForCausalLM": Architecture(served=("index_init_tokens", "index_local_tokens")),
    "HYV4ForCausalLM": _PLAIN,
    HY4_FLASH: Architecture(served=("use_compressed_indexer",)),
    "KimiK31ForConditionalGeneration": _KIMI,
    "KimiK3LinearForCausalLM": _KIMI,
    "KimiLinearForCausalLM": _KIMI,
    # A layer without RoPE pads its rows with zeros, and one that shares rows calls its source's attention.
    "MistralLarge4ForCausalLM": Architecture(
        served=("ssmax_scaling", "indexer_ssmax_scaling", "kv_sharing_config"),
        applied=(
            *("nope_layer_flags", "indexer_nope_layer_flags", "indexer_ssmax_scaling", "indexer_norm_eps"),
            *("index_kv_dtype", "dsa_fp8_indexer", "dsa_detach_indexer_input"),
        ),
        writes_rows=True,
    ),
    "GigaChat4ForCausalLM": _PLAIN,
    "Xing4_0ForCausalLM": _PLAIN,
}
_REFUSED = {
    "DeepseekV4": "of DeepSeek-V4's family, which SGLang runs on its dsv4 backend",
    "Ernie5_5": "which SGLang runs on a backend of its own",
    "Dots3Note": "which SGLang runs on a backend of its own",
}


def objections(model: Any) -> Iterator[str]:
    """To a transformers config as SGLang has loaded it."""
    name, text = name_of(model), _language_model(model)
    if name not in ARCHITECTURES:
        reason = next((why for start, why in _REFUSED.items() if name.startswith(start)), None)
        yield f"the model is a {name}, {reason or 'not one of ' + ', '.join(ARCHITECTURES)}"
        return
    yield from plugins.rule_objections(text, of(model).served, of(model).applied)
    if getattr(text, "llama_4_scaling", None):
        yield "the model's llama_4_scaling asks for a scale that SGLang hands only to its own kernels"
    if pools_keys(model) and text.qk_rope_head_dim:
        yield "the model's qk_rope_head_dim asks for RoPE beside pooled index keys"


def of(model: Any) -> Architecture:
    """A draft has its target's entry."""
    return ARCHITECTURES.get(name_of(model).removesuffix("NextN"), _PLAIN)


def config(model: Any, tp: int) -> nsa.Config:
    return plugins.config(_language_model(model), tp, of(model).applied)


def pools_keys(model: Any) -> bool:
    return "index_kpool" in of(model).served and (getattr(_language_model(model), "index_kpool", None) or 1) > 1


def name_of(model: Any) -> str:
    """A multimodal host, such as Pixtral, goes by its language model's name."""
    parts = model, _language_model(model)
    names = [name for part in parts for name in getattr(part, "architectures", None) or ()]
    known = (name for name in names if name.removesuffix("NextN") in ARCHITECTURES)
    return next(known, names[0] if names else "model without an architecture")


def _language_model(model: Any) -> Any:
    text = getattr(model, "text_config", None)
    return model if getattr(text, "index_topk", None) is None else text
