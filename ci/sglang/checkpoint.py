"""Writes a small checkpoint with a draft layer, and the tokens that transformers generates from it.

With a random head, greedy tokens hang on near ties that fp8 rounding flips, and no draft is ever accepted. So the head
alone is fitted. Each token of a chosen continuation gets the hidden state that should predict it as its row, and a
decoy token gets a state most of the way to that of dense attention. Rounding then changes no token, while a wrong
selection does. The target reads one half of each row, and the draft the other.
"""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from ..small_models import small_glm_flash, small_model

CONTEXT, HIDDEN, PROMPT_VOCABULARY = 512, 512, 256
PROMPT_LENS = (200, 270, 488)  # the last request runs into the context limit
NEW_TOKENS, DRAFT_STEPS = 24, 3
WRONG_DRAFTS = (5, 7, 10, 11, 19)  # which of the new tokens the draft mistakes, so that 0 to 3 drafts get accepted


@torch.no_grad()
def write(folder: Path, name: str) -> None:
    """`folder` gets the checkpoint, and expected.json."""
    target, draft = model_of(name, draft=False), model_of(name, draft=True)
    _decoder(draft).embed_tokens = _decoder(target).embed_tokens
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(PROMPT_VOCABULARY, (length,), generator=generator) for length in PROMPT_LENS]
    _fit_head(target, draft, prompts)
    outputs = [
        target.generate(prompt[None], max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    _save(folder, target, draft)
    if name == "flash":  # SGLang clamps only with a CUDA kernel, and transformers needs a number
        config = folder / "config.json"
        config.write_text(config.read_text().replace('"swiglu_limit": 1000000000.0', '"swiglu_limit": null'))
    expected = {"prompts": [prompt.tolist() for prompt in prompts], "outputs": outputs}
    (folder / "expected.json").write_text(json.dumps(expected))


def verify_steps(tokens: int) -> int:
    """The verify steps that EAGLE needs for this many new tokens, if the draft predicts what it was fitted to."""
    done, steps = 1, 0
    while done < tokens:
        accepted = next((i for i in range(DRAFT_STEPS) if done + i in WRONG_DRAFTS), DRAFT_STEPS)
        done, steps = done + accepted + 1, steps + 1
    return steps


@torch.no_grad()
def model_of(name: str, draft: bool):
    settings = {"seed": int(draft), "vocab_size": 512, "hidden_size": HIDDEN, "max_position_embeddings": CONTEXT}
    # SGLang reads these from real checkpoints, and transformers has no default for them.
    settings |= {"num_nextn_predict_layers": 1, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
    settings |= {"scoring_func": "sigmoid", "indexer_rope_interleave": name == "glm"}
    if name == "flash":
        model = _glm_flash(draft, settings)
    else:  # SGLang's draft layer always has experts
        model = small_model(name, layers=1 if draft else 2, first_k_dense_replace=0 if draft else 2, **settings)
    embedding = _decoder(model).embed_tokens.weight
    embedding.copy_(normalize(embedding) * HIDDEN**0.5)  # the draft's `enorm` leaves these as they are
    _decoder(model).norm.weight.copy_((torch.arange(HIDDEN) < HIDDEN // 2) != draft)
    for layer in _decoder(model).layers:
        layer.self_attn.o_proj.weight.mul_(4)  # so that attention weighs as much as the token itself
        if draft:
            layer.mlp.experts.down_proj.mul_(0.1)  # routing has near ties too
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    return model


def _glm_flash(draft: bool, settings: dict):
    """The target has a linear layer and two that select."""
    kinds = ["deepseek_sparse_attention"] if draft else ["linear_attention", *["deepseek_sparse_attention"] * 2]
    mlps = {"mlp_layer_types": ["sparse" if draft else "dense"] * len(kinds), "first_k_dense_replace": len(kinds)}
    model = small_glm_flash(kinds, mhc=True, index_kpool_compress=True, swiglu_limit=1e9, **mlps, **settings)
    for name, weight in model.named_parameters():
        if draft and name.endswith("_hc.fn"):  # SGLang's draft has one residual stream, so these must all be alike
            weight.zero_()
    return model


def _decoder(model):
    return getattr(model.model, "language_model", model.model)


def _fit_head(target, draft, prompts: list[torch.Tensor]) -> None:
    head = target.lm_head.weight.zero_()
    for request, prompt in enumerate(prompts):
        chosen = PROMPT_VOCABULARY + 2 * (request * NEW_TOKENS + torch.arange(NEW_TOKENS))
        tokens = torch.cat([prompt, chosen[:-1]])
        right, decoy = _states(target, tokens)
        drafted, draft_decoy = _states(draft, tokens[1:])  # a draft's position i holds token i + 1
        wrong = torch.tensor([i in WRONG_DRAFTS for i in range(NEW_TOKENS)]).unsqueeze(1)
        head[chosen] = right + torch.where(wrong, draft_decoy, drafted)
        head[chosen + 1] = decoy + torch.where(wrong, drafted, draft_decoy)
    head.copy_(head.bfloat16())


def _states(model, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The last hidden states, and their decoys."""
    dense = copy.deepcopy(model)
    for layer in _decoder(dense).layers:
        if getattr(layer.self_attn, "indexer", None) is not None:
            layer.self_attn.indexer.index_topk = CONTEXT
    sparse, wrong = (normalize(m.model(tokens[None]).last_hidden_state[0, -NEW_TOKENS:]) for m in (model, dense))
    return sparse, normalize(sparse + 2 * wrong)


def _save(folder: Path, target, draft) -> None:
    draft.bfloat16().save_pretrained(folder)
    drafts = {key.replace("language_model.", ""): value for key, value in _saved(folder).items()}
    target.bfloat16().save_pretrained(folder)
    layer = {key.removeprefix("model.layers.0."): value for key, value in drafts.items() if ".layers.0." in key}
    layer |= {
        "enorm.weight": torch.ones(HIDDEN).bfloat16(),
        "hnorm.weight": torch.ones(HIDDEN).bfloat16(),
        "eh_proj.weight": torch.eye(HIDDEN, 2 * HIDDEN).bfloat16(),  # the token alone, not the target's state
        "shared_head.norm.weight": drafts["model.norm.weight"],
    }
    layer = {f"model.layers.{len(_decoder(target).layers)}.{key}": value for key, value in layer.items()}
    save_file(_saved(folder) | layer, folder / "model.safetensors", metadata={"format": "pt"})


def _saved(folder: Path) -> dict[str, torch.Tensor]:
    return {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
