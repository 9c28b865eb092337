"""One rank's attention layer, built from SGLang's own pools, indexer and backend registry, and checked by torch."""

from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.tbo_backend import TboAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from transformers import AutoConfig

from .stand_ins import IS_OLD, PLATFORM

DEVICE, DRAFTS, PAGE, SLOTS, ROWS, SCALE = PLATFORM["device"], 4, 64, 16384, 4, 0.11
LATENT_ROWS = {"plain": (torch.bfloat16, 576), "fp8": (torch.float8_e4m3fn, 656), "raw": (torch.float8_e4m3fn, 576)}


class Rank:
    """Rows 1 to 4 of the table are requests. The test keeps its own copy of all that was stored, by slot."""

    def __init__(self, folder, latent="plain"):
        torch.manual_seed(0)
        self.model = model = AutoConfig.from_pretrained(folder)
        self.heads = model.num_attention_heads // get_parallel().attn_tp_size
        dtype, width = LATENT_ROWS[latent]
        pool = DSATokenToKVPool(SLOTS, PAGE, 512, dtype, 64, 1, DEVICE, 128, False, width)
        self._start(model, pool, model.max_position_embeddings)
        self.keys, self._latents = (torch.zeros(SLOTS + PAGE, width, device=DEVICE) for width in (128, 576))
        self.layer = RadixAttention(self.heads, 576, SCALE, num_kv_heads=1, layer_id=0, v_head_dim=512)
        self.indexer = _indexer(model)

    def _start(self, model, pool, context):
        self.runner = SimpleNamespace(
            model_config=SimpleNamespace(hf_config=model),
            kv_cache_dtype=pool.dtype,
            req_to_token_pool=ReqToTokenPool(ROWS, context + 71, DEVICE, False),  # EAGLE's width
            token_to_kv_pool=pool,
        )
        self.table, self.page = self.runner.req_to_token_pool.req_to_token, pool.page_size
        # A page of zeros stands for all of a long prefix that no step stored.
        self.table[1:] = SLOTS + torch.arange(self.table.shape[1], device=DEVICE) % self.page
        self._free = (torch.randperm(SLOTS // self.page - 1) + 1).tolist()
        self.backend = self.new_backend()

    def new_backend(self):
        return ATTENTION_BACKENDS["dsa"](self.runner)

    def new_tbo_backend(self):
        return TboAttnBackend.init_new(self.new_backend)

    def batch(self, mode, prefixes, new_lens, rows=None):
        """A step as SGLang's scheduler describes it, with slots for its tokens. Row 0 is a padding request."""
        rows = list(range(1, len(prefixes) + 1)) if rows is None else rows
        places = [(row, prefix + i) for row, prefix, n in zip(rows, prefixes, new_lens, strict=True) for i in range(n)]
        token_rows, positions = _integers(places).view(-1, 2).T.contiguous()
        for row, page in {(row, position // self.page) for row, position in places if row}:
            if (entries := self.table[row, page * self.page :][: self.page])[0] >= SLOTS:
                entries.copy_(self._free.pop() * self.page + torch.arange(len(entries)))
        slots = self.table[token_rows, positions]
        lengths = _integers(prefixes) + (0 if mode.is_target_verify() else _integers(new_lens))
        batch = ForwardBatch(mode, len(rows), token_rows, _integers(rows), lengths, slots.long(), None)
        batch.positions = positions  # and `input_ids` are the tokens' rows, which `check` needs
        if mode.is_target_verify():
            batch.spec_info = verify_input(len(rows), positions)
        elif not mode.is_decode_or_idle():
            batch.extend_seq_lens, batch.extend_prefix_lens = _integers(new_lens).int(), _integers(prefixes).int()
            batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu = list(new_lens), list(prefixes)
            batch.extend_num_tokens, batch.seq_lens_cpu = len(places), lengths.cpu()
        return batch

    def fill(self, *lengths, last=150):
        """Gives requests these prefixes, of which the `last` tokens are really stored. Returns the lengths."""
        new_lens = [min(length, last) for length in lengths]
        batch = self.batch(ForwardMode.EXTEND, [n - new for n, new in zip(lengths, new_lens, strict=True)], new_lens)
        inputs = self.inputs(sum(new_lens))
        self.backend.init_forward_metadata(batch)
        with forward_context(ForwardContext(attn_backend=self.backend)):
            if IS_OLD:
                self.indexer(inputs.x, inputs.q_lora, batch.positions, batch, 0, return_indices=False)
            else:
                self.indexer.forward_k_only(inputs.x, batch.positions, batch, 0)
        # SGLang's own kernel stores the last few rows. Triton's interpreter would take seconds for them all.
        few = torch.arange(len(inputs.k), device=DEVICE)[-4:]
        self.backend.store_latent(0, inputs.k.index_fill(0, few, 0), inputs.k_rope.index_fill(0, few, 0))
        theirs = batch.out_cache_loc[few], inputs.k[few], inputs.k_rope[few]
        self.runner.token_to_kv_pool.set_mla_kv_buffer(self.layer, *theirs)
        self._remember(batch, inputs)
        return list(lengths)

    def inputs(self, tokens):
        shapes = {"x": (256,), "q_lora": (128,), "q": (self.heads, 512), "q_rope": (self.heads, 64)}
        shapes |= {"k": (1, 512), "k_rope": (1, 64)}
        values = {name: torch.randn(tokens, *shape, device=DEVICE).bfloat16() for name, shape in shapes.items()}
        for name in ("k", "k_rope"):  # values that every format holds exactly, so that one tight bound serves all
            values[name] = values[name].clamp(-3.5, 3.5).to(torch.float8_e4m3fn).bfloat16()
        values["k"][..., ::128] = 3.5  # 448 / 128, so each tile's scale is a power of two whoever writes it
        return SimpleNamespace(**values)

    def forward(self, backend, batch, inputs):
        """The calls that the model makes."""
        with forward_context(ForwardContext(attn_backend=backend)):
            picks = self.indexer(inputs.x, inputs.q_lora, batch.positions, batch, 0)
            parts = {"q_rope": inputs.q_rope, "k_rope": inputs.k_rope, "topk_indices": picks}
            return picks, self.layer(inputs.q, inputs.k, inputs.k, batch, **parts)

    def step(self, batch, backend=None, planned=False):
        backend, inputs = backend or self.backend, self.inputs(len(batch.positions))
        if not planned:
            backend.init_forward_metadata(batch)
        self.check(batch, inputs, *self.forward(backend, batch, inputs))

    def check(self, batch, inputs, picks, out):
        queries, weights = self._remember(batch, inputs)
        for token, (row, position) in enumerate(zip(batch.input_ids.tolist(), batch.positions.tolist(), strict=True)):
            chosen = picks[token][picks[token] >= 0].long()
            if row == 0:
                assert not len(chosen) and not out[token].any()
                continue
            assert len(chosen.unique()) == min(position + 1, self.model.index_topk) and chosen.max() <= position
            slots = self.table[row, : position + 1].long()
            scores = (weights[token] @ (queries[token] @ self.keys.T).relu())[slots]
            cut, spread = scores.topk(len(chosen)).values[-1], scores.abs().max()
            wrong = (scores >= cut) != torch.zeros_like(slots, dtype=torch.bool).index_fill(0, chosen, True)
            assert ((scores[wrong] - cut).abs() <= 0.08 * spread).all()  # fp8 may swap picks near the cut only
            latents = self._latents[slots[chosen]]
            q = torch.cat([inputs.q[token], inputs.q_rope[token]], dim=1).float()
            expected = (q @ latents.T * SCALE).softmax(1) @ latents[:, :512]
            assert (out[token].view_as(expected) - expected).norm() <= 0.02 * expected.norm()

    def _remember(self, batch, inputs):
        """Notes the step's rows, and gives its index queries and weights."""
        indexer, x = self.indexer, inputs.x.float()
        parts = [indexer.wk_weights_proj] if indexer.use_dsa_indexer_fusion else [indexer.wk, indexer.weights_proj]
        projected = x @ torch.cat([part.weight for part in parts]).float().T
        keys = torch.nn.functional.layer_norm(projected[:, None, :128], (128,))
        queries = (inputs.q_lora.float() @ indexer.wq_b.weight.float().T).unflatten(1, (-1, 128))
        cos, sin = indexer.rotary_emb.cos_sin_cache[batch.positions].float().unsqueeze(1).chunk(2, dim=2)
        pairs = (
            (slice(0, 32), slice(32, 64)) if indexer.rotary_emb.is_neox_style else (slice(0, 64, 2), slice(1, 64, 2))
        )
        for values in (keys, queries):
            first, second = (values[..., part].clone() for part in pairs)
            values[..., pairs[0]], values[..., pairs[1]] = first * cos - second * sin, second * cos + first * sin
        self.keys[batch.out_cache_loc] = keys[:, 0]
        self._latents[batch.out_cache_loc] = torch.cat([inputs.k, inputs.k_rope], dim=2)[:, 0].float()
        return queries, projected[:, 128:]


def verify_input(requests, positions):
    """As EAGLE makes it: with a tree mask, and without lengths on the host."""
    tree = torch.arange(requests * DRAFTS, device=DEVICE).view(requests, DRAFTS)
    return EagleVerifyInput(
        draft_token=tree.flatten(),
        custom_mask=torch.ones(4096, dtype=torch.bool, device=DEVICE),
        positions=positions,
        retrieve_index=tree,
        retrieve_next_token=tree,
        retrieve_next_sibling=tree,
        retrieve_cum_len=None,
        spec_steps=DRAFTS - 1,
        topk=1,
        draft_token_num=DRAFTS,
        capture_hidden_mode=None,
        seq_lens_sum=None,
        seq_lens_cpu=None,
    )


def _integers(values):
    return torch.tensor(values, dtype=torch.int64, device=DEVICE)


def _indexer(model):
    rope = dict(model.rope_parameters, rope_type="deepseek_yarn")
    sizes = 256, model.index_n_heads, 128, 64, model.index_topk, 128, model.max_position_embeddings
    with torch.device(DEVICE):
        indexer = Indexer(*sizes, 10000.0, 0, "ue8m0", rope_scaling=rope, is_neox_style="glm" not in model.model_type)
    for name, weight in indexer.named_parameters():
        if "k_norm" not in name:
            weight.data = torch.randn_like(weight, dtype=torch.bfloat16) / weight.shape[1] ** 0.5
    return indexer.requires_grad_(False)
