"""Bad arguments get an error that names the argument, before anything is written."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import portable_nsa as nsa
from portable_nsa import Batch, CapacityError, InputError

CONFIG = nsa.Config(heads=2, index_heads=4, scale=0.1, topk=8)
TABLE = torch.tensor([[0, 1], [2, 3]], dtype=torch.int32)
ATTENTION = nsa.SparseAttention(CONFIG, device="cpu")


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def plan(batch=None, attention=ATTENTION, **limits):
    return attention.plan(batch or Batch.verify(TABLE, [5, 70], 2), **limits)


def cache(config=CONFIG, **options):
    return nsa.Cache.allocate(config, 4, device="cpu", **options)


def attention(**changes):
    return nsa.SparseAttention(dataclasses.replace(CONFIG, **changes), device="cpu")


def layer_arguments():
    rows = {"q": ones(4, 2, 576), "latent": -ones(4, 576), "index_q": ones(4, 4, 128), "index_k": ones(4, 128)}
    return {"plan": plan(), "cache": cache(), "index_weights": ones(4, 4), "out": ones(4, 2, 512), **rows}


def without(field):
    tensors = {"latent": cache().latent, "index": cache().index, field: None}
    return nsa.Cache.wrap(CONFIG, **tensors, page_size=64, latent_format="fp8", index_format="fp8", hadamard=True)


def written(arguments):
    tensors = arguments["cache"].latent, arguments["cache"].index
    return any(tensor.any() for tensor in tensors if tensor is not None)


def test_the_arguments_that_the_other_tests_spoil_are_good():
    arguments = layer_arguments()
    assert ATTENTION(**arguments) is arguments["out"]
    assert written(arguments) and (arguments["out"] < 0).all()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("plan", lambda: Batch.decode(TABLE, [5]), "plan: expected a Plan, got Batch"),
        ("plan", lambda: plan(attention=attention(topk=16)), "plan: expected one made for topk=8, got 16"),
        ("plan", lambda: plan(Batch.decode(TABLE, [5], page_size=16)), "page_size: .* cache's 64, or 1, got 16"),
        ("cache", lambda: cache(dataclasses.replace(CONFIG, rope_dim=0)), "cache: expected one made for rope_dim=64"),
        ("cache", lambda: cache(dtype=torch.float16), "latent: expected a torch.float16"),
        ("cache", lambda: without("index"), "index_k: needs cache.index, but that is None"),
        ("cache", lambda: without("latent"), "latent: needs cache.latent, but that is None"),
        ("q", lambda: ones(4, 3, 576), r"q: expected .* shape \[any, 2, 576\] on cpu, got .* \[4, 3, 576\]"),
        ("q", lambda: ones(3, 2, 576), "q: expected a row for each of 4 tokens, got 3 rows"),
        ("q", lambda: ones(4, 2, 576, dtype=torch.float32), "q: expected a torch.bfloat16.*got a torch.float32"),
        ("q", lambda: ones(4, 2, 576).to("meta"), "q: expected .* on cpu, got .* on meta"),
        ("q", lambda: None, "q: expected .* got None"),
        ("q", lambda: (ones(4, 2, 512),), r"q: expected a tensor or a \(nope, rope\) pair, got 1"),
        ("q", lambda: (ones(4, 2, 512), None), r"q\[1\]: expected"),
        ("q", lambda: (ones(4, 2, 512), ones(5, 2, 64)), r"q\[1\]: expected .* \[4, 2, 64\]"),
        ("latent", lambda: ones(4, 512), r"latent: expected .* \[any, 576\]"),
        ("latent", lambda: (ones(4, 64), ones(4, 512)), r"latent\[0\]: expected .* \[any, 512\]"),
        ("index_k", lambda: ones(4, 1, 128), r"index_k: expected .* \[any, 128\]"),
        ("index_q", lambda: ones(4, 4, 128, dtype=torch.float8_e4m3fn), "index_q: expected a torch.bfloat16"),
        ("index_weights", lambda: ones(4, 4, 1), r"index_weights: expected .* \[4, 4\]"),
        ("sink", lambda: ones(2), "sink: expected a torch.float32"),
        ("out", lambda: ones(4, 2, 576), r"out: expected .* \[4, 2, 512\]"),
        ("out", lambda: ones(1, 2, 512).expand(4, 2, 512), "out: expected elements that do not overlap"),
    ],
)
def test_a_layer_checks_everything_before_it_writes(name, value, message):
    arguments = layer_arguments() | {name: value()}
    with pytest.raises(InputError, match=f"^{message}"):
        ATTENTION(**arguments)
    assert not written(arguments) and (arguments["out"] == 1).all()


def test_a_layer_chooses_every_kernel_before_it_writes():
    arguments = layer_arguments()
    with pytest.raises(nsa.UnsupportedError, match="no kernel serves 'attend'"):
        nsa.SparseAttention(CONFIG, device="cpu", kernels={"attend": "flashmla"})(**arguments)
    assert not written(arguments)


def tree():
    return Batch.verify(TABLE, [5, 70], 2, parents=[-1, 0])


@pytest.mark.parametrize("kind", [np.int16, np.uint32, torch.tensor])
def test_a_list_may_hold_any_kind_of_integer(kind):
    batch = Batch.verify(TABLE, [kind(5), kind(70)], 2, parents=[-1, kind(0)])
    assert plan(batch).slots.tolist() == [5, 6, 198, 199]


@pytest.mark.parametrize("nothing", [[], (), np.zeros((0, 3), dtype=np.int64)], ids=["list", "tuple", "array"])
def test_no_requests_need_no_tensor(nothing):
    idle = plan(Batch.verify(TABLE, [], 3, parents=nothing))
    result = nsa.accept(nothing, torch.zeros(0, 3, 5), plan=idle, temperature=[], uniforms=nothing)
    assert [part.shape for part in result] == [(0, 3), (0,), (0, 3)]


@pytest.mark.parametrize("stop", [2, np.array(2), torch.tensor(2), [torch.tensor([2])]])
def test_rows_and_a_stop_token_may_be_tensors_or_arrays(stop):
    result = nsa.accept([torch.tensor([0, 1, 2])], torch.eye(4)[None, 1:], stop_tokens=stop)
    assert result.tokens.tolist() == [[1, 2, -1]]


def test_the_second_half_refuses_the_whole_steps_rows():
    whole = Batch.verify(TABLE, [5, 70], 3, parents=[-1, 0, 0])
    second, stored = whole.split()[1], cache()
    ATTENTION.store(plan(whole), stored, torch.arange(1, 7).bfloat16()[:, None].expand(6, 576), None)
    drafts, logits, before = [[0, 1, 2]] * 2, torch.eye(3)[[2, 0, 0, 1, 0, 0]].view(2, 3, 3), stored.latent.clone()
    result = nsa.accept(drafts, logits, plan=plan(whole))
    assert result.path.tolist() == [[0, 2, -1], [0, 1, -1]]
    with pytest.raises(InputError, match=r"^result: expected the rows of this half's own 1 requests"):
        ATTENTION.commit(plan(second), stored, result)
    assert torch.equal(stored.latent, before)
    with pytest.raises(InputError, match=r"^draft_tokens: expected the rows of this half's own 1 requests"):
        nsa.accept(drafts, logits, plan=plan(second))
    assert nsa.accept(drafts, logits, plan=plan(second, max_tokens=6)).counts.tolist() == [2, 0]  # a padded half


def test_topk_takes_rows_that_overlap(device, kernels):
    scores = torch.tensor([0, 9, 1, 8, 2, 7, 3, 10], dtype=torch.bfloat16, device=device).unfold(0, 6, 1)
    assert nsa.topk(scores, [6] * 3, 2, kernels=kernels).sort().values.tolist() == [[1, 3], [0, 2], [1, 5]]


def commit(path):
    ATTENTION.commit(plan(tree()), cache(), SimpleNamespace(path=path))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Batch.decode([[0, 1]], [5]), "table: expected a 2-D int32 or int64 tensor"),
        (lambda: Batch.decode(TABLE.float(), [5]), "table: expected a 2-D int32"),
        (lambda: Batch.decode(TABLE.T, [5]), "table: expected contiguous rows"),
        (lambda: Batch.decode(TABLE, 5), "prefix_lens: expected 1-D int32 or int64 values, got 5"),
        (lambda: Batch.decode(TABLE, [5.0]), "prefix_lens: expected 1-D"),
        (lambda: Batch.decode(TABLE, [True]), "prefix_lens: expected 1-D"),
        (lambda: Batch.decode(TABLE, [5, None]), "prefix_lens: expected 1-D"),
        (lambda: Batch.decode(TABLE, [2**70]), "prefix_lens: expected 1-D"),
        (lambda: Batch.decode(TABLE, "5"), "prefix_lens: expected 1-D"),
        (lambda: Batch.decode(TABLE, [5], rows=[0, 1]), "rows: expected 1 values, got 2"),
        (lambda: Batch.decode(TABLE, [5], page_size=0), "page_size: expected an integer from 1 to 256"),
        (lambda: Batch.extend(TABLE, [5, 6], [1]), "new_lens: expected 2 values, got 1"),
        (lambda: Batch.extend(TABLE, [5], [-1]), "new_lens: expected lengths of at least 0, got -1"),
        (lambda: Batch.extend(TABLE, [5], torch.tensor([1], device="meta")), "num_tokens: expected the sum"),
        (lambda: Batch.verify(TABLE, [5], 0), "num_draft_tokens: expected an integer of at least 1"),
        (lambda: Batch.verify(TABLE, [5], torch.tensor(4)), "num_draft_tokens: expected an integer"),
        (lambda: Batch.verify(TABLE, [5, 6], np.array([4, 4])), "num_draft_tokens: expected an integer"),
        (lambda: nsa.table_width(np.array(4.0)), "max_context: expected an integer"),
        (lambda: Batch.decode(TABLE, [torch.tensor(5, device="meta")]), "prefix_lens: expected 1-D"),
        (lambda: Batch.verify(TABLE, [5], 3, parents=[]), r"parents: expected shape \[3\] or \[1, 3\]"),
        (lambda: Batch.verify(TABLE, [5], 3, parents=[-1, 0]), r"parents: expected shape \[3\] or \[1, 3\]"),
        (lambda: Batch.verify(TABLE, [5], 3, parents=[-1, 2, 0]), "parents: .* each parent before its child"),
        (lambda: Batch.verify(TABLE, [5], 2, parents=[0, 0]), "parents: expected -1 for the root"),
        (lambda: Batch.verify(TABLE, [5], 65, parents=range(-1, 64)), "parents: .* at most 64 nodes"),
        (lambda: nsa.table_width(-1), "max_context: expected an integer of at least 0"),
        (lambda: nsa.SparseAttention("glm-5"), "config: expected a Config, got 'glm-5'"),
        (lambda: nsa.SparseAttention(CONFIG, device="meta"), "device: expected 'cpu', 'cuda' or 'cuda:N'"),
        (lambda: nsa.SparseAttention(CONFIG, kernels=None), "kernels: expected a name, or a dict"),
        (lambda: nsa.SparseAttention(CONFIG, kernels={"attend": None}), "kernels: expected one of"),
        (lambda: nsa.SparseAttention(CONFIG, batch_invariant="no"), "batch_invariant: expected one of"),
        (lambda: nsa.SparseAttention(CONFIG, workspace_bytes=0), "workspace_bytes: expected an integer"),
        (lambda: cache(latent_format="bf16"), "latent_format: expected one of 'plain', 'fp8', 'fp8_raw'"),
        (lambda: cache(dtype=torch.float8_e4m3fn), "dtype: expected one of"),
        (lambda: nsa.Cache.allocate(CONFIG, 2**25), "pages: expected an integer from 1 to 33554431"),
        (lambda: cache().move([1, 2], [3]), "dst_slots: expected 2 values, got 1"),
        (lambda: plan(Batch.decode(TABLE.to("meta"), [5])), "table: expected a tensor on cpu"),
        (lambda: plan(Batch.decode(TABLE, [5], rows=[-1])), "rows: request 0 uses row -1"),
        (lambda: plan(max_requests=2**40), "max_requests: expected an integer from 0 to 2147483647"),
        (lambda: attention(topk=2**70), "topk: expected an integer from 1 to 2147483647"),
        (lambda: nsa.topk(ones(1, 4), [4], 2**70), "k: expected an integer from 1 to 2147483647"),
        (lambda: plan(max_tokens=2**31), "max_tokens: expected at most"),
        (lambda: plan().update(Batch.decode(TABLE.clone(), [5])), "table: expected the plan's own"),
        (lambda: plan().update(Batch.decode(TABLE[:1], [5])), "table: expected the plan's own"),
        (lambda: plan().update(Batch.decode(TABLE, [0], page_size=1)), "page_size: expected the plan's 64, got 1"),
        (lambda: plan().update(tree()), "parents: expected none, as in the plan's first batch"),
        (lambda: plan(tree()).update(Batch.decode(TABLE, [5])), "parents: expected a tree"),
        (lambda: ATTENTION.attend(plan(), cache(), ones(4, 2, 576), ones(4, 8)), "picks: expected a torch.int32"),
        (lambda: ATTENTION.select(plan(), cache(), ones(4, 4, 128), ones(4, 4), out=ones(4, 8)), "out: expected"),
        (lambda: ATTENTION.commit(plan(), cache(), [1, 1]), "result: expected what accept returned"),
        (lambda: commit(ones(2, 3, dtype=torch.int32)), r"result.path: expected .* \[any, 2\]"),
        (lambda: commit(ones(1, 2, dtype=torch.int32)), "result: expected the plan's 2 requests, got 1"),
        (lambda: nsa.topk([[1.0]], [1], 1), "scores: expected a Tensor"),
        (lambda: nsa.topk(ones(4), [4], 1), r"scores: expected .* \[any, any\]"),
        (lambda: nsa.topk(ones(2, 4), [4], 1), "lengths: expected 2 values, got 1"),
        (lambda: nsa.topk(ones(1, 4), [4], 0), "k: expected an integer of at least 1"),
    ],
)
def test_the_error_names_the_argument(call, message):
    with pytest.raises(InputError, match=f"^{message}"):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Batch.extend(TABLE, [5, 6], [3, 4], num_tokens=6), "num_tokens: expected at least 7"),
        (lambda: plan(max_tokens=3), "max_tokens: the batch needs 4, but the plan was made for 3"),
        (lambda: plan().update(Batch.decode(TABLE, [5, 5, -1])), "max_requests: the batch needs 3"),
        (lambda: plan(Batch.decode(TABLE, [5, 5, 5])), "rows: request 2 uses row 2, but the table has 2 rows"),
        (lambda: plan(Batch.decode(TABLE, [128])), "table: request 0 needs 129 positions, a width of 3"),
        (lambda: plan(Batch.decode(TABLE, [2**40])), "prefix_lens: .* the library's limit is 1049600"),
        (lambda: nsa.topk(ones(1, 4), [5], 1), "lengths: a row needs 5 scores, but scores has 4 columns"),
    ],
)
def test_a_capacity_error_names_the_size_that_would_do(call, message):
    with pytest.raises(CapacityError, match=f"^{message}") as caught:
        call()
    assert isinstance(caught.value, ValueError)
