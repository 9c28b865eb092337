"""SGLang's whole engine, started with the switch on, generates what transformers does."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ..small_models import ARCHITECTURES
from .checkpoint import CONTEXT, NEW_TOKENS, model_of, verify_steps
from .engines import LAUNCHES, MODELS, REFUSED

TIMEOUT = 900  # seconds


def finished(runs, name):
    run = runs[name].result(TIMEOUT)
    assert run.status == 0 and len(run.found) == 2, run.log[-6000:]
    return run


@pytest.mark.parametrize("name", LAUNCHES)
def test_greedy_tokens_are_those_of_transformers(runs, name):
    run = finished(runs, name)
    *whole, cut_short = run.expected["outputs"]
    for *outputs, at_the_limit in ([request["output_ids"] for request in round_] for round_ in run.found):
        assert outputs == whole
        assert at_the_limit == cut_short[: len(at_the_limit)]
        assert len(run.expected["prompts"][-1]) + len(at_the_limit) >= CONTEXT - 2  # SGLang keeps two positions back
    if "attn_dp_size" not in LAUNCHES[name]:  # there, a prompt's second visit goes to the other rank
        with_a_page = run.found[1][name.startswith("flash") :]  # the first prompt is shorter than its page
        assert all(request["meta_info"]["cached_tokens"] for request in with_a_page)


@pytest.mark.parametrize("name", [name for name in LAUNCHES if "eagle" in name])
def test_exactly_the_right_drafts_are_accepted(runs, name):
    """The count holds only if the draft's attention is right too, at each of its steps."""
    for request in (request for round_ in finished(runs, name).found for request in round_):
        assert request["meta_info"]["spec_verify_ct"] == verify_steps(len(request["output_ids"])) < NEW_TOKENS / 2


@pytest.mark.parametrize("name", LAUNCHES)
def test_one_line_reports_the_takeover(runs, name):
    latent = "fp8_raw" if "raw" in name else "fp8" if "fp8" in name else "plain"
    heads = 8 // LAUNCHES[name].get("tp_size", 1) * LAUNCHES[name].get("attn_dp_size", 1)
    (line,) = re.findall(r"portable_nsa \S+ serves DSA in SGLang \S+: (.*)", finished(runs, name).log)
    assert line.startswith(f"{heads} heads a rank, {latent} latent rows, plan=")
    assert ("attend=reference" in line) != torch.cuda.is_available()
    assert line.endswith("sharing always" if heads < 8 else "sharing never")


if torch.cuda.is_available():

    @pytest.mark.parametrize("name", LAUNCHES)
    def test_graphs_run_where_they_are_asked_for(runs, name):
        log, graphs = finished(runs, name).log, name.endswith("graphs")
        assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", log)) == {str(graphs)}
        assert ("True" in re.findall(r"Prefill batch.*cuda graph: (\w+)", log)) == graphs
        captured = re.findall(r"Capture (draft decode|draft extend) CUDA graph end", log)
        assert captured == (["draft decode", "draft extend"] if graphs and "eagle" in name else [])


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsupported_option_stops_start_up_before_the_weights_load(runs, name):
    run = runs[name].result(TIMEOUT)
    assert run.status != 0 and not run.found
    assert "--enable-torch-compile asks for torch.compile" in run.log
    assert "Load weight begin" not in run.log


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_a_wrong_selection_would_change_the_tokens(checkpoints, model):
    """The tests above could fail: here the indexer's RoPE pairs the wrong values, as the other architecture's does."""
    architecture = getattr(transformers, f"{ARCHITECTURES[model]}ForCausalLM")  # SGLang takes over the Auto classes
    wrong = architecture.from_pretrained(checkpoints / model, dtype=torch.float32).requires_grad_(False)
    order = torch.cat([torch.arange(64).view(32, 2).T.flatten(), torch.arange(64, 128)])
    for indexer in filter(None, (layer.self_attn.indexer for layer in wrong.model.layers)):
        for weight in (indexer.wk.weight, *indexer.wq_b.weight.split(128)):
            weight.copy_(weight[order])
    expected = json.loads((checkpoints / model / "expected.json").read_text())
    prompt, output = expected["prompts"][-1], expected["outputs"][-1]
    assert wrong(torch.tensor([prompt + output[:-1]])).logits[0, -NEW_TOKENS:].argmax(1).tolist() != output


@pytest.mark.skipif("flash" not in MODELS, reason="0.5.17 has no GLM-5.3-Flash")
def test_wrong_pooling_would_change_the_tokens(checkpoints):
    """Here each place in a group gets the bias of the next."""
    wrong, expected = model_of("flash", draft=False), json.loads((checkpoints / "flash" / "expected.json").read_text())
    wrong.lm_head.weight.copy_(load_file(checkpoints / "flash" / "model.safetensors")["lm_head.weight"])
    prompt, output = expected["prompts"][0], expected["outputs"][0]

    def tokens():
        return wrong(torch.tensor([prompt + output[:-1]])).logits[0, -NEW_TOKENS:].argmax(1).tolist()

    assert tokens() == output
    for name, bias in wrong.named_parameters():
        if name.endswith("compress_ape"):
            bias.copy_(bias.roll(1, 0))
    assert tokens() != output
