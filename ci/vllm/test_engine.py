"""vLLM's whole engine, started with the switch on, generates what transformers does."""

import ipaddress
import json
import re

import pytest
import torch
import transformers

from ..small_models import ARCHITECTURES
from .checkpoint import CONTEXT, DRAFT_STEPS, NEW_TOKENS, TOPK, verify_steps
from .engines import LAUNCHES, REFUSED, TIMEOUT, finished
from .serve import LONE_LEN


@pytest.mark.parametrize("name", LAUNCHES)
def test_greedy_tokens_are_those_of_transformers(runs, name):
    run = finished(runs, name)
    assert run.found["outputs"] == run.expected["outputs"]
    lengths = [len(prompt) for prompt in run.expected["prompts"]]
    assert min(lengths) > TOPK and max(lengths) + NEW_TOKENS == CONTEXT


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_cached_prefix_gives_the_same_tokens(runs, name):
    run = finished(runs, name)
    assert (run.found["again"], run.found["cached"]) == (run.expected["outputs"][-1][:2], 64)


@pytest.mark.parametrize("name", LAUNCHES)
def test_short_prompts_attend_densely_beside_a_sparse_request(runs, checkpoints, name):
    """The head is not fitted to these, so their odds are compared, against the distance that another context makes."""
    run = finished(runs, name)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints / name.partition("-")[0], dtype=torch.float32)
    for prompt, odds in run.found["mixed"]:
        other = [*run.expected["prompts"][0][: TOPK - 1], prompt[-1]]
        right, wrong = (model(torch.tensor([tokens])).logits[0, -1] for tokens in (prompt, other))
        assert (torch.tensor(odds) - right).std() < 0.25 * (wrong - right).std()
    if "full" not in name:
        assert "dense step without a context, after 3 sparse tokens" in run.log
        assert "dense step with a context" in run.log or not ("overlap" in name or torch.cuda.is_available())


@pytest.mark.parametrize("name", [name for name in LAUNCHES if "nvidia" in name and "graphs" not in name])
def test_a_step_that_is_all_dense_has_index_queries_only_for_the_draft(runs, name):
    counts = re.findall(r"(\d+) index queries", finished(runs, name).log.partition("a short prompt alone")[2])
    drafting_ranks = LAUNCHES[name].get("tensor_parallel_size", 1) * ("mtp" in name)
    assert "0" in counts and counts.count(str(LONE_LEN)) == drafting_ranks


@pytest.mark.parametrize("name", [name for name in LAUNCHES if "mtp" in name])
def test_exactly_the_right_drafts_are_accepted(runs, name):
    """The count holds only if the draft's attention is right too, at each of its steps."""
    run = finished(runs, name)
    assert run.found["verify_steps"] == len(run.expected["prompts"]) * verify_steps(NEW_TOKENS)


@pytest.mark.parametrize("name", [name for name in LAUNCHES if "overlap" in name])
def test_overlap_splits_prefill_and_verify_steps(runs, name):
    """GLM's second layer shares the first one's picks, so its tokens are right only if each half keeps its own."""
    cuts = set(map(int, re.findall(r"half 1 starts at token (\d+)", finished(runs, name).log)))
    assert max(cuts) > TOPK and min(cuts) <= 4


@pytest.mark.parametrize("name", LAUNCHES)
def test_ranks_share_the_selection_of_prefills_unless_they_overlap(runs, name):
    shared = set(map(int, re.findall(r"ranks share (\d+) tokens", finished(runs, name).log)))
    assert bool(shared) == ("sharing" in name) and not shared & {1, 2}


@pytest.mark.parametrize("name", LAUNCHES)
def test_long_prefills_are_sharded_by_token_alone_and_beside_a_verify_step(runs, name):
    decodes = set(map(int, re.findall(r"sharded step after (\d+) decode tokens", finished(runs, name).log)))
    assert decodes == ({0, 1 + DRAFT_STEPS} if "shards" in name else set())


@pytest.mark.parametrize("name", LAUNCHES)
def test_one_line_reports_the_takeover(runs, name):
    heads = 8 // LAUNCHES[name].get("tensor_parallel_size", 1)
    latent = re.search("fp8_raw|fp8|plain", name)[0]
    lines = re.findall(r"portable_nsa \S+ serves DSA in vLLM \S+: (.*) latent rows", finished(runs, name).log)
    assert lines == [f"{heads} heads a rank, {latent}"]


@pytest.mark.parametrize("name", LAUNCHES)
def test_every_socket_is_on_loopback(runs, name):
    addresses = finished(runs, name).found["addresses"]
    assert addresses and all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses)


@pytest.mark.parametrize("name", REFUSED)
def test_unsupported_options_stop_start_up_before_the_weights_load(runs, name):
    run = runs[name].result(TIMEOUT)
    assert run.status != 0 and not run.found
    assert "--attention-backend FLASHMLA_SPARSE asks for another attention backend\n  --enable-lora" in run.log
    assert "Initializing a V1 LLM engine" not in run.log


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_attending_to_everything_would_change_the_tokens(checkpoints, model):
    dense = transformers.AutoModelForCausalLM.from_pretrained(checkpoints / model, dtype=torch.float32)
    for indexer in filter(None, (layer.self_attn.indexer for layer in dense.model.layers)):
        indexer.index_topk = CONTEXT
    expected = json.loads((checkpoints / model / "expected.json").read_text())
    for prompt, output in zip(expected["prompts"], expected["outputs"], strict=True):
        tokens = dense(torch.tensor([prompt + output[:-1]])).logits[0, -NEW_TOKENS:].argmax(1)
        assert (tokens != torch.tensor(output)).sum() > NEW_TOKENS / 2
