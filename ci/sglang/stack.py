"""A model's own attention layers in SGLang, on one rank. Torch checks each selection and attention as it happens."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v2
from torch.nn.functional import linear, rms_norm

from portable_nsa.kernels import interpreter

from . import models
from .rank import DRAFTS, LATENT_ROWS, ROWS, SLOTS, Rank

_AXES = torch.tensor([1, 2, 3])  # Hy4-Flash's tokens get their position times these, as an image's have three


class Stack(Rank):
    """`sparse` counts the tokens that were checked in a layer where they left out some of what they saw."""

    def __init__(self, name, runner, latent="plain"):
        torch.manual_seed(0)
        self.model = model = runner.model_config.hf_text_config
        count, pooled = model.num_hidden_layers, getattr(model, "index_kpool", 1)
        dtype, width = LATENT_ROWS[latent][0], 512 + model.qk_rope_head_dim
        groups = {"index_kpool": pooled, "tail_extra_slots": DRAFTS} if pooled > 1 else {}
        sizes = SLOTS, 64 * pooled, 512, dtype, model.qk_rope_head_dim, count, "cpu", 128, False, width
        self._start(runner.model_config.hf_config, DSATokenToKVPool(*sizes, **groups), models.CONTEXT)
        self._own = _prepare_hy4_flash(model) if name == "hy_v4_flash" else {}
        with (
            set_default_torch_dtype(torch.bfloat16),
            mock.patch.object(Indexer, *_fusion(name), create=True),
            mock.patch.object(factory, "get_rope_cpu", lambda *args: factory.get_rope(*args[:-1])),  # it wants YaRN
        ):
            layers = [models.attention(name, model, index, **self._own) for index in range(count)]
        self.layers = torch.nn.ModuleList(layers)
        for layer in layers if name == "kimi_k31" else ():  # its gates are bf16, as SGLang leaves them only on a GPU
            layer.indexer._project_head_gates = lambda x, indexer=layer.indexer: indexer.weights_proj(x)[0]
        if name == "mistral_large_4":
            _link_mistral(self.layers, model)
        _randomise(self.layers)
        self._kept, self._picks, self.sparse = {}, {}, 0
        for layer in self.layers:
            if getattr(layer, "indexer", None) is not None:
                layer.indexer.register_forward_hook(self._check_picks, with_kwargs=True)
        self.hooks = [
            each.register_forward_hook(self._check_attention, with_kwargs=True)
            for each in {layer.attn_mqa for layer in self.layers}
        ]

    def inputs(self, tokens):
        return SimpleNamespace(x=torch.randn(len(self.layers), tokens, self.model.hidden_size).bfloat16())

    def forward(self, backend, batch, inputs, layers=slice(None)):
        """Each layer has an input of its own, and gets the picks of the one before."""
        picks, outputs, batch.hy4f_layouts = None, [], {}
        with forward_context(ForwardContext(attn_backend=backend)), torch.no_grad():
            positions = batch.positions
            if self._own:
                self._own["rope_store"].write(positions := positions * _AXES[:, None], batch.out_cache_loc)
            for layer, x in zip(self.layers[layers], inputs.x, strict=False):
                offer(layer, x, batch)
                out = layer(positions, x, batch, None, prev_topk_indices=picks)
                out, picks = out if isinstance(out, tuple) else (out, None)
                outputs.append(out)
        return outputs

    def check(self, *_):
        """The hooks have."""

    def _keep(self, key, batch, values):
        kept = self._kept.setdefault(key, torch.zeros(SLOTS + self.page, values.shape[1]))
        kept[batch.out_cache_loc] = values[: len(batch.out_cache_loc)].float()
        return kept

    def _tokens(self, batch):
        for token, (row, position) in enumerate(zip(batch.input_ids.tolist(), batch.positions.tolist(), strict=True)):
            assert row <= ROWS
            yield token, row, position, self.table[row, : position + 1].long()

    def _check_picks(self, indexer, _, given, picks):
        batch = given["forward_batch"]
        kept, rule = _RULES[type(indexer).__name__](indexer, given["x"], given["q_lora"], given["positions"], batch)
        kept = self._keep(indexer, batch, kept)
        for token, row, position, slots in self._tokens(batch):
            chosen = self._picks[row, position] = picks[token][picks[token] >= 0].long()
            if row == 0:
                assert not len(chosen)
                continue
            scores, count = rule(token, kept[slots])
            assert len(chosen) == len(chosen.unique()) == count and chosen.max() <= position
            cut, spread = scores.topk(count).values[-1], scores.nan_to_num(0, 0, 0).abs().max()
            wrong = (scores >= cut) != torch.zeros_like(slots, dtype=torch.bool).index_fill(0, chosen, True)
            assert ((scores[wrong] - cut).abs() <= 0.08 * spread).all()  # fp8 may swap picks near the cut only

    def _check_attention(self, layer, inputs, given, out):
        q, latent, _, batch = inputs
        fresh = torch.cat([latent, given["k_rope"]], dim=2)[:, 0]
        rows = self._keep(layer, batch, fresh) if given.get("save_kv_cache", True) else self._kept[layer]
        sink = given.get("attn_sink", torch.full((q.shape[1],), -torch.inf))
        for token, row, position, slots in self._tokens(batch):
            if row == 0:
                assert not out[token].any()
                continue
            picked = rows[slots[self._picks[row, position]]]  # of the last layer that selected for this token
            logits = torch.cat([q[token], given["q_rope"][token]], dim=1).float() @ picked.T * layer.scaling
            expected = torch.cat([logits, sink[:, None]], dim=1).softmax(1)[:, :-1] @ picked[:, :512]
            assert (out[token].view_as(expected) - expected).norm() <= 0.02 * expected.norm()
            self.sparse += len(picked) <= position


def offer(layer, x, batch):
    """What the decoder layer does before it calls attention."""
    context = deepseek_v2.get_attn_tp_context()
    inputs = sys.modules[type(context).__module__].AttentionInputs  # the releases keep it in different files
    context.set_attn_inputs(inputs(x, batch, layer.prepare_qkv_latent))


# Each rule gives what is kept of each token, and a function from that to a token's scores by position and its count of
# picks. A forced position scores infinity.
def _plain(indexer, x, q_lora, positions, batch):
    """By SGLang's own methods."""
    with mock.patch.object(indexer, "_maybe_rotate", lambda values: values):
        queries, keys, weights = indexer._get_q_k_bf16(q_lora, x, positions, False, batch)
    weights = indexer.weights_proj(x)[0] if weights is None else weights

    def rule(token, seen):
        scores = _scores(queries[token], weights[token], seen)
        scores = indexer._mask_init_and_local_tokens(scores[None], torch.tensor([len(seen)]))[0]
        return scores, min(len(seen), indexer.index_topk)

    return keys, rule


def _glm_flash(indexer, x, q_lora, positions, batch):
    queries, weights = indexer.wq_b(q_lora)[0].unflatten(1, (-1, 128)), indexer.weights_proj(x.float())[0]

    def rule(token, seen):
        keys = _pooled(*seen[: len(seen) // 4 * 4].chunk(2, dim=1), indexer.index_kpool_compress_ape)
        return _by_position(_scores(queries[token], weights[token], keys), len(seen), indexer.index_topk // 4)

    return torch.cat([indexer.k_norm(indexer.wk(x)[0]), linear(x, indexer.index_kpool_compress_gate)], dim=1), rule


def _hy4_flash(indexer, x, q_lora, positions, batch):
    queries, weights = indexer.query_projection(q_lora)[0].unflatten(1, (-1, 128)), indexer.head_weight_projection(x)[0]

    by_pair = torch.cat([_AXES.repeat(10), _AXES[:1].repeat(2)])  # its mrope_section, interleaved

    def rotated(heads, places):
        pairs = torch.view_as_complex(heads[:, 64:].float().unflatten(1, (32, 2)).contiguous())
        turned = pairs * torch.polar(torch.ones(()), places[:, None] * by_pair * indexer.inv_freq)
        return torch.cat([heads[:, :64].float(), turned.real, turned.imag], dim=1)

    def rule(token, seen):
        whole = seen[: (len(seen) - 1) // 4 * 4]
        keys = _pooled(indexer.key_value_projection(whole), indexer.key_gating(whole), indexer.intra_group_ape)
        keys = rotated(rms_norm(keys, (128,), indexer.key_norm, indexer.eps), 4 * torch.arange(len(keys)))
        scores = _scores(rotated(queries[token], positions[0, token, None]), weights[token], keys)
        return _by_position(scores, len(seen), indexer.group_budget)

    return indexer.token_key_norm(indexer.token_key_projection(x)[0]), rule


def _window(indexer, x, q_lora, positions, batch):
    def rule(token, seen):
        count = min(len(seen), models.WINDOW)
        return torch.where(torch.arange(len(seen)) >= len(seen) - count, 1.0, 0.0), count

    return x, rule


_RULES = {"Indexer": _plain, "IndexerKPool": _glm_flash, "FlashIndexPool": _hy4_flash, "FlashWindowIndexer": _window}


def _scores(queries, weights, keys):
    return weights.float() @ (queries.float() @ keys.T).relu()


def _pooled(values, gates, bias):
    return ((gates.view(-1, 4, 128) + bias).softmax(1) * values.view(-1, 4, 128)).sum(1)


def _by_position(scores, seen, budget):
    tail = seen - 4 * len(scores)
    return torch.cat([scores.repeat_interleave(4), torch.full((tail,), torch.inf)]), 4 * min(len(scores), budget) + tail


def _fusion(name):
    """SGLang has the indexer's SSMax only with the one projection that it uses on CUDA."""
    return "_can_use_dsa_indexer_fusion", lambda *_: name == "mistral_large_4"


def _prepare_hy4_flash(config):
    from sglang.srt.models.hunyuan_v4_flash import _MRopePositionStore

    interpreter.install()  # or its kernel's casts to fp8 are misrounded
    return {"rope_store": _MRopePositionStore(config.mrope_section)}


def _link_mistral(layers, config):
    from sglang.srt.models.mistral_large_4 import MistralLarge4Model

    whole = [SimpleNamespace(self_attn=layer) for layer in layers]
    model = SimpleNamespace(config=config, layers=whole, start_layer=0, local_attention_layers=lambda: layers)
    MistralLarge4Model._share_provider_attention(model)
    MistralLarge4Model._skip_rope_on_nope_indexers(model)


def _randomise(layers):
    for name, weight in layers.requires_grad_(False).named_parameters():
        if "ssmax" in name:
            weight.uniform_(0.02, 1)
        elif "sink" in name or name.endswith("_ape"):
            weight.normal_(2, 2)
        elif weight.dim() == 2:
            weight.normal_(std=weight.shape[1] ** -0.5)
    for layer in layers:  # as the loader leaves them
        keys, values = layer.kv_b_proj.weight.unflatten(0, (layer.num_local_heads, -1)).tensor_split([-64], dim=1)
        layer.w_kc, layer.w_vc = keys.contiguous(), values.transpose(1, 2).contiguous()
