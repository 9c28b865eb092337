"""`Config`: the presets, and checkpoints' configurations as people really save them."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest

from portable_nsa import Config, InputError, Layer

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
    assert dataclasses.astuple(Config.preset(name, tp=8))[:7] == expected
    assert dataclasses.astuple(Config.from_pretrained(model, tp=8))[:7] == expected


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
        ({"index_kpool": 4, "index_local_tokens": 8}, "not implemented: index_kpool with index_local_tokens"),
        ({"index_kpool": 4, "index_kpool_compress": False}, "index_kpool_compress=False is not implemented"),
        ({"index_kpool": 3}, "index_topk: expected a multiple of index_kpool=3"),
        ({"use_compressed_indexer": True, "compressed_indexer_key_pooling": "mean"}, "key_pooling='mean' is not"),
        ({"indexer_ssmax_scaling": True}, "indexer_ssmax_scaling asks for SSMax.*Use Config.layers"),
        ({"index_relu": False, "indexer_budget": 8, "flash_indexer": 1}, "index_relu, indexer_budget, flash_indexer: "),
        ({"dsa_config": {"window": 128}}, "dsa_config.window: unknown"),
        ({"dsa_config": {"index_local_tokens": 2048}}, "index_topk: expected more than"),
        ({"dsa_config": {"index_num_heads": 8}}, "index_n_heads: given twice, as 64 and as 8"),
        ({"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4_scaling_beta: unknown"),
        ({"rope_parameters": {"rope_type": "default", "gain": 2}}, "rope_parameters.gain: unknown"),
        ({"rope_scaling": {"type": "Yarn2", **YARN}}, "rope_scaling.type: expected"),
        ({"no_rope_layers": [1, 1, 1, 0]}, "no_rope_layers leaves some layers without RoPE.*Use Config.layers"),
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
        (DEEPSEEK | {"model_type": "deepseek_v4"}, "compress_ratios.*Use Config.layers"),
        (DEEPSEEK | {"compress_ratios": [4, 128]}, "compress_ratios.*Use Config.layers"),
        ({"thinker_config": {"text_config": GLM}}, "thinker_config: an indexer is not looked for here"),
        ({"text_config": GLM, "index_init_tokens": 4096}, "index_topk: expected more than"),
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
    assert json.dumps(dataclasses.astuple(config)[:7]) == "[8, 32, 0.0625, 2048, 512, 64, 128]"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"topk": 0}, "topk: expected an integer of at least 1"),
        ({"topk": 0, "window": 8, "local": 1}, "topk: expected at least 1 beside"),
        ({"stride": 4}, "window: expected one beside a stride"),
        ({"stride": 4, "pool": 2, "window": 8}, "stride: expected 1 beside pool"),
        ({"pool": 512}, "pool: expected at most 256"),
        ({"pool": 4, "initial": 6}, "initial: expected a multiple of pool=4"),
        ({"overlap": True}, "overlap: expected False without"),
        ({"overlap": 1, "pool": 2}, "overlap: expected one of True, False"),
        ({"blocks": 255}, "blocks: expected enough to hold topk=2048"),
        ({"blocks": 512, "local": 1}, "blocks: expected 0 beside"),
        ({"blocks": 512, "block_size": 6}, "block_size: expected a power of two"),
        ({"window": -1}, "window: expected an integer of at least 0"),
    ],
)
def test_rules_that_do_not_go_together_are_named(rules, message):
    with pytest.raises(InputError, match=f"^{message}"):
        Config(8, 32, 0.1, **rules)


FLASH = GLM | {"index_kpool": 4, "index_kpool_compress": True, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0}


@pytest.mark.parametrize(
    ("model", "rules", "picks"),
    [
        (FLASH, (512, 4, 0, 0), 2051),
        (GLM | {"use_compressed_indexer": True, "compressed_indexer_group_topk": 512}, (511, 4, 0, 1), 2048),
        (GLM | {"index_init_tokens": 16, "index_local_tokens": 1024}, (1008, 1, 16, 1024), 2048),
    ],
    ids=["glm-5.3-flash", "hy4-flash", "longcat"],
)
def test_pooled_keys_and_forced_picks_come_out_of_the_budget(model, rules, picks):
    config = Config.from_pretrained(model)
    assert (config.topk, config.pool, config.initial, config.local) == rules and config.max_picks == picks


@pytest.mark.parametrize(
    ("keys", "makers"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6]),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, [0, 1, 2, 2, 2, 2, 6]),
        ({"index_topk_freq": 4}, [0, 1, 1, 1, 1, 5, 5]),
        ({"index_topk_pattern": "FSSFFSF", "index_topk_freq": 4}, [0, 0, 0, 3, 4, 4, 6]),
        ({"cli_factor": 2, "index_topk_pattern": "FFFFFFF"}, [0, 0, 2, 2, 4, 4, 6]),
        ({"indexer_types": ["full", *["shared"] * 6, "full"], "cli_factor": 2}, [0] * 7),
        ({"model_type": "longcat_flash", "num_layers": 2, "cli_factor": 2}, [0, 0, 2, 2]),
    ],
)
def test_each_spelling_of_shared_picks(keys, makers):
    config = Config.preset("glm-5", tp=8)
    expected = [Layer(config, index, index if maker == index else None, maker) for index, maker in enumerate(makers)]
    assert Config.layers(GLM | {"num_hidden_layers": 7} | keys, tp=8) == expected


def test_layers_of_other_kinds():
    kimi = Config.layers({"text_config": NO_INDEXER | {"dsa_config": DSA_BLOCK, "num_hidden_layers": 7}})
    assert [index for index, layer in enumerate(kimi) if layer != Layer(None)] == [2, 6]
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    assert Config.layers(FLASH | kinds) == [Layer(None), Layer(Config.preset("glm-5.3-flash"), 1, 1, 1)]
    kinds |= {"layer_types": ["sliding_attention", "sparse"], "sliding_window": 512, "swa_num_attention_heads": 16}
    window, pooled = Config.layers(GLM | kinds | {"use_compressed_indexer": True, "swa_qk_nope_head_dim": 336})
    assert window == Layer(Config(16, 32, 0.05, topk=0, window=512), rows=0) and pooled.config.window == 0


@pytest.mark.parametrize(
    "keys",
    [
        {"no_rope_layers": [1, 1, 0, 0], "kv_source_layers": [0, 0, 2, 2]},
        {"nope_layer_flags": [0, 0, 1, 1], "kv_sharing_config": {"source_layers_str": "0,0,2,2"}},
    ],
)
def test_shared_rows_and_layers_without_rope_which_keep_the_scale(keys):
    rope = Config.preset("glm-5")
    nope, model = dataclasses.replace(rope, rope_dim=0), GLM | {"num_hidden_layers": 4, "index_topk_pattern": "FFFS"}
    expected = [Layer(rope, 0, 0, 0), Layer(rope, 0, 1, 1), Layer(nope, 2, 2, 2), Layer(nope, 2, None, 2)]
    assert Config.layers(model | keys | {"indexer_ssmax_scaling": True}) == expected


V4 = {"model_type": "deepseek_v4", "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64}
V4 |= {"index_topk": 512, "index_n_heads": 64, "index_head_dim": 128, "sliding_window": 128, "num_hidden_layers": 3}
V4 |= {"compress_ratios": [0, 4, 128, 0], "rope_scaling": {"type": "yarn", "factor": 16}}
V41 = V4 | {"model_type": "deepseek_v41", "index_n_heads": 32, "num_hidden_layers": 40}
V41 |= {"compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0], "kv_source_layer_ids": [2, 8, 14, 20]}
V41 |= {"index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "candidate_source_layer_id": 20}
V41 |= {"candidate_topk_blocks": 2048, "candidate_block_size": 8}


def test_deepseek_v4s_three_kinds_of_layer():
    sparse = Config.preset("deepseek-v4", tp=2)
    dense = dataclasses.replace(sparse, stride=128, topk=0, overlap=False)
    assert Config.layers(V4, tp=2) == [Layer(sparse.sliding, 0), Layer(sparse, 1, 1, 1), Layer(dense, 2)]


def test_deepseek_v41_shares_rows_keys_picks_and_blocks():
    layers, late = Config.layers({"text_config": V41}), Config.preset("deepseek-v4.1")
    early = dataclasses.replace(late, stride=2, blocks=0)
    assert [layers[index] for index in (1, 2, 13, 20, 23, 36, 39)] == [
        *(Layer(late.sliding, 1), Layer(early, 2, 2, 2), Layer(early, 8, None, 8)),
        *(
            Layer(late, 20, 20, 20, 20),
            Layer(late, 20, None, 20),
            Layer(late, 20, 20, 36, 20),
            Layer(late, 20, None, 36),
        ),
    ]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GLM, "num_hidden_layers: missing"),
        (V4 | {"compress_ratios": [0, 4]}, "compress_ratios: expected an entry for each of 3 layers, got 2"),
        (V4 | {"compress_ratios": [128, -2, 128]}, "compress_ratios: -2 is not implemented"),
        (V41 | {"kv_source_layer_ids": [2]}, "compress_ratios: layer 20 uses rows"),
        (V41 | {"index_source_layer_ids": [8]}, "layer 2 reuses the picks of an earlier layer, but none"),
        (GLM | {"num_hidden_layers": 2, "index_topk_pattern": "SF"}, "layer 0 reuses the picks"),
        (GLM | {"num_hidden_layers": 2, "layer_types": ["sparse", "mamba"]}, "layer_types: 'mamba' is not implemented"),
        (GLM | {"num_hidden_layers": 2, "kv_source_layers": [1, 1]}, "kv_source_layers: expected layer 0 to name"),
        (GLM | {"num_hidden_layers": 2, "kv_source_layers": [0, 0], "no_rope_layers": [1, 0]}, "rows like its own"),
        (FLASH | {"num_hidden_layers": 2, "model_type": "glm5_next"}, "layer_types: missing"),
    ],
)
def test_layers_that_cannot_be_told_are_refused_by_name(model, message):
    with pytest.raises(InputError, match=message):
        Config.layers(model)
