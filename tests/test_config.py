"""`Config`: the presets, and checkpoints' configurations as people really save them."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest

from portable_nsa import Config, InputError

YARN = {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
DEEPSEEK = {
    "model_type": "deepseek_v32",
    "num_attention_heads": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rope_scaling": {"type": "yarn", **YARN},
}
GLM = DEEPSEEK | {
    "model_type": "glm_moe_dsa",
    "num_attention_heads": 64,
    "index_n_heads": 32,
    "qk_nope_head_dim": 192,
    "rope_scaling": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
}
WITH_YARN, WITHOUT_YARN = 0.1352338, 0.0721688  # (1 + ln(40) / 10)^2 / sqrt(192), and 1 / sqrt(192)


@pytest.mark.parametrize(
    ("name", "model", "heads", "index_heads", "scale"),
    [("deepseek-v3.2", DEEPSEEK, 16, 64, WITH_YARN), ("glm-5", GLM, 8, 32, 0.0625)],
)
def test_a_preset_is_its_checkpoint_and_tp_divides_only_the_heads(name, model, heads, index_heads, scale):
    expected = pytest.approx((heads, index_heads, scale, 2048, 512, 64, 128), rel=1e-6)
    assert dataclasses.astuple(Config.preset(name, tp=8)) == expected
    assert dataclasses.astuple(Config.from_pretrained(model, tp=8)) == expected


def test_every_size_comes_from_its_own_key():
    sizes = {"index_n_heads": 3, "index_head_dim": 32, "index_topk": 7.0, "kv_lora_rank": 48, "qk_rope_head_dim": 0}
    config = Config.from_pretrained(GLM | sizes | {"num_attention_heads": 5, "qk_nope_head_dim": 16})
    assert config == Config(5, 3, 0.25, topk=7, latent_dim=48, rope_dim=0, index_dim=32)


@pytest.mark.parametrize(
    ("rope", "scale"),
    [
        ({"rope_scaling": {"rope_type": "yarn", **YARN}}, WITH_YARN),
        ({"rope_scaling": {"type": "deepseek_yarn", **YARN}}, WITH_YARN),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "yarn", **YARN}}, WITH_YARN),
        ({"rope_parameters": {"rope_type": "default"}}, WITH_YARN),
        ({"rope_scaling": None}, WITHOUT_YARN),
        ({"rope_scaling": {"rope_type": "default", **YARN}}, WITHOUT_YARN),
        ({"rope_scaling": {"type": "yarn", "factor": 40}}, WITHOUT_YARN),
        ({"rope_scaling": {"type": "yarn", **YARN, "factor": 0.5}}, WITHOUT_YARN),
        ({"rope_scaling": {"type": "yarn", **YARN, "mscale_all_dim": 0.707}}, 0.1147214),
    ],
)
def test_yarn_changes_the_scale(rope, scale):
    assert Config.from_pretrained(DEEPSEEK | rope).scale == pytest.approx(scale, rel=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_or_its_folder_in_any_encoding(tmp_path, monkeypatch, encoding):
    text = json.dumps(DEEPSEEK | {"_name_or_path": "模型"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (tmp_path, tmp_path / "config.json", str(tmp_path), "~/config.json"):
        assert Config.from_pretrained(source) == Config.from_pretrained(DEEPSEEK)


NO_INDEXER = {key: value for key, value in GLM.items() if not key.startswith("index_")}
DSA_BLOCK = {"index_topk": 2048, "index_num_heads": 32, "index_head_dim": 128, "dsa_layers": [3, 7]}


@pytest.mark.parametrize(
    "source",
    [
        SimpleNamespace(to_dict=lambda: GLM),
        {"model_type": "vision", "text_config": GLM},
        {"model_type": "vision", "index_topk": None, "llm_config": GLM},
        {"llm_config": {"text_config": GLM}},
        {"text_config": NO_INDEXER | {"dsa_config": DSA_BLOCK}},
        {"text_config": NO_INDEXER, "dsa_config": DSA_BLOCK},
        GLM | {"dsa_config": DSA_BLOCK},
    ],
)
def test_the_indexer_is_found_wherever_it_is_kept(source):
    assert Config.from_pretrained(source) == Config.preset("glm-5")


@pytest.mark.parametrize(
    "keys",
    [
        {"indexer_types": ["full", "shared"], "index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_pattern": "FS", "index_share_for_mtp_iteration": True, "indexer_rope_interleave": True},
        {"index_init_tokens": 0, "index_local_tokens": None, "index_unheard_of": None, "image_token_index": 9},
        {"index_kpool": 1, "index_kpool_compress": False},
        {"use_compressed_indexer": False, "compressed_indexer_compress_ratio": 4},
        {"no_rope_layers": [1, 1], "sliding_window": 512, "layer_types": ["indexed_attention", "sliding_attention"]},
        {"rope_parameters": {"indexed_attention": {"rope_type": "default"}, "sliding_attention": YARN}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2048, "attention_factor": 1.0}},
    ],
)
def test_keys_that_leave_a_layers_maths_alone_are_accepted(keys):
    assert Config.from_pretrained(GLM | keys) == Config.preset("glm-5")


@pytest.mark.parametrize("nest", [lambda model: model, lambda model: {"llm_config": model}], ids=["flat", "nested"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"index_init_tokens": 16, "index_local_tokens": 1024}, "index_init_tokens asks.*index_local_tokens asks"),
        ({"use_compressed_indexer": True}, "use_compressed_indexer asks for pooled"),
        ({"index_relu": False, "indexer_budget": 8, "flash_indexer": 1}, "index_relu, indexer_budget, flash_indexer: "),
        ({"dsa_config": {"window": 128}}, "dsa_config.window: unknown"),
        ({"dsa_config": {"index_local_tokens": 8}}, "index_local_tokens asks for forced picks"),
        ({"dsa_config": {"index_num_heads": 8}}, "index_n_heads: given twice, as 64 and as 8"),
        ({"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4_scaling_beta: unknown"),
        ({"rope_parameters": {"rope_type": "default", "gain": 2}}, "rope_parameters.gain: unknown"),
        ({"rope_scaling": {"type": "Yarn2", **YARN}}, "rope_scaling.type: expected"),
        ({"no_rope_layers": [1, 1, 1, 0]}, "no_rope_layers leaves some layers without RoPE"),
        ({"sliding_window": 128}, "sliding_window asks for a window"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping asks"),
    ],
)
def test_a_key_that_would_change_the_maths_is_refused_by_name(keys, message, nest):
    with pytest.raises(InputError, match=message):
        Config.from_pretrained(nest(DEEPSEEK | keys))


@pytest.mark.parametrize("field", [{"attention_factor": 1.0}, {"apply_yarn_scaling": False}, {"apply_scale": False}])
def test_a_scale_on_which_engines_disagree_is_refused(field):
    model = DEEPSEEK | {"qk_nope_head_dim": 64}
    rope = {"type": "yarn", "factor": 2048, **field}
    assert Config.from_pretrained(model | {"rope_scaling": rope}).scale == pytest.approx(0.088388, rel=1e-5)
    with pytest.raises(InputError, match=f"rope_scaling.{next(iter(field))}: engines disagree"):
        Config.from_pretrained(model | {"rope_scaling": rope | {"mscale_all_dim": 1}})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3 has no indexer"),
        (GLM | {"index_topk": None}, "glm_moe_dsa has no indexer"),
        (DEEPSEEK | {"model_type": "deepseek_v4"}, "DeepSeek-V4.*not implemented"),
        (DEEPSEEK | {"compress_ratios": [4, 128]}, "DeepSeek-V4.*not implemented"),
        ({"thinker_config": {"text_config": GLM}}, "thinker_config: an indexer is not looked for here"),
        ({"text_config": GLM, "index_init_tokens": 16}, "index_init_tokens asks for forced picks"),
        (GLM | {"index_kpool": 4}, r"pooled index keys \(index_kpool=4\)"),
        ({key: GLM[key] for key in GLM if key != "kv_lora_rank"}, "kv_lora_rank: missing"),
        (GLM | {"index_n_heads": "32"}, "index_n_heads: expected an integer from 1 to 16777216, got '32'"),
        (GLM | {"qk_nope_head_dim": 10**400}, "qk_nope_head_dim: expected an integer from 1"),
        (GLM | {"rope_scaling": {"type": "yarn", **YARN, "mscale_all_dim": 1e300}}, "mscale_all_dim: expected"),
        ("~no-such-user/model", "~no-such-user/model: cannot be read"),
        (GLM | {"index_topk": 20.5}, "index_topk: expected an integer"),
        (GLM | {"rope_scaling": "yarn"}, "rope_scaling: expected an object"),
        (GLM | {"rope_scaling": {"type": "yarn", "mscale_all_dim": 1}}, "rope_scaling.factor: expected a positive"),
        (GLM | {"rope_scaling": YARN}, "rope_scaling.rope_type: missing"),
        ([GLM], "source: expected a folder, a config.json, a dict"),
        ("zai-org/GLM-5", "zai-org/GLM-5: cannot be read"),
    ],
)
def test_a_bad_model_is_refused_by_name(source, message):
    with pytest.raises(InputError, match=message):
        Config.from_pretrained(source)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{\n"index_topk": 2048,\n}', "not valid JSON.*line [23]"),
        (b"\x80\x02 a pickle", "not valid JSON"),
        (b"[" * 100000, "not valid JSON"),
        (b"[]", "expected a JSON object"),
    ],
    ids=["empty", "trailing-comma", "binary", "deep", "list"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=f"config.json: {message}"):
        Config.from_pretrained(tmp_path)


def test_a_file_of_weights_is_refused_by_its_size(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(InputError, match=r"model\.safetensors: .* too large for a config\.json"):
        Config.from_pretrained(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "value"),
    [("heads", 0), ("heads", True), ("topk", 2.0), ("rope_dim", -1)]
    + [("scale", scale) for scale in (0, 10**400, float("nan"), float("inf"), "0.1", None)],
)
def test_a_bad_field_is_named(name, value):
    with pytest.raises(InputError, match=f"^{name}: expected"):
        Config(**{"heads": 8, "index_heads": 32, "scale": 0.1, name: value})


@pytest.mark.parametrize(
    ("name", "tp", "message"),
    [("glm5", 1, "one of 'deepseek-v3.2', 'glm-5'"), ("glm-5", 3, "divisor of the model's 64"), ("glm-5", 0, "tp: ")],
)
def test_a_bad_preset_is_named(name, tp, message):
    with pytest.raises(InputError, match=message):
        Config.preset(name, tp)


def test_numpy_numbers_become_plain_ones():
    config = Config(np.int64(8), np.int32(32), np.float32(0.0625))
    assert json.dumps(dataclasses.astuple(config)) == "[8, 32, 0.0625, 2048, 512, 64, 128]"
