"""A layer's calls under `torch.compile`: one graph for all steps and layers, with eager's bits."""

import copy
import pickle
import re
import subprocess
import sys
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import portable_nsa as nsa

CONFIG = nsa.Config(heads=2, index_heads=3, scale=0.1, topk=8, latent_dim=128, rope_dim=16, index_dim=32)
SHAPES = (2, 144), (144,), (3, 32), (32,), (3,)
PAGES, PAGE_SIZE = 6, 16
PLAIN = {"latent_format": "plain", "index_format": "plain", "hadamard": False}
BACKENDS = "eager", "aot_eager", "inductor"
every_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(torch._logging._internal.trace_log, "handlers", [])  # pytest's would have every graph printed
    torch.manual_seed(0)
    torch.compiler.reset()
    # Graphs cached on disk would outlive a change to an operator.
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def attn(device):
    return nsa.SparseAttention(CONFIG, device=device)


@pytest.fixture
def table(device):
    return torch.arange(PAGES, dtype=torch.int32, device=device).view(2, -1)


def new_cache(device, **formats):
    return nsa.Cache.allocate(CONFIG, PAGES, page_size=PAGE_SIZE, device=device, **formats)


def new_inputs(tokens, device):
    return [torch.randn(tokens, *shape).to(device, torch.bfloat16) for shape in SHAPES]


def extend(table, prefixes, new_lens):
    return nsa.Batch.extend(table, prefixes, new_lens, page_size=PAGE_SIZE)


def tree_step(attn, table, prefix):
    """A plan of two trees, and a verdict whose paths move a row."""
    plan = attn.plan(nsa.Batch.verify(table, [prefix, 3], 3, parents=[-1, 0, 0], page_size=PAGE_SIZE))
    logits = torch.eye(5, device=attn.device)[[2, 3, 4]].expand(2, 3, 5)
    result = nsa.accept([[0, 1, 2]] * 2, logits, plan=plan)
    assert result.path.tolist() == [[0, 2, -1]] * 2
    return plan, result


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def stored(cache):
    return [tensor.view(torch.uint8).clone() for tensor in (cache.latent, cache.index) if tensor is not None]


def assert_like_eager(compiled, function, attn, plan, cache, *inputs):
    twin, twins = copy.deepcopy((cache, inputs))
    assert_same(compiled(attn, plan, cache, *inputs), function(attn, plan, twin, *twins))
    assert_same((stored(cache), inputs), (stored(twin), twins))


def whole(attn, plan, cache, *inputs):
    return attn(plan, cache, *inputs)


def in_parts(attn, plan, cache, q, latent, index_q, index_k, index_weights):
    attn.store(plan, cache, latent, index_k)
    picks = attn.select(plan, cache, index_q, index_weights)
    return picks, attn.attend(plan, cache, q, picks, return_lse=True)


def commit(attn, plan, cache, result):
    attn.commit(plan, cache, result)


@every_backend
@pytest.mark.parametrize("function", [whole, in_parts])
def test_one_graph_serves_every_step_and_layer(attn, table, device, backend, function):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    caches = [new_cache(device), new_cache(device)]
    plan = attn.plan(extend(table, [0, 0], [11, 9]))
    for prefixes, new_lens in ([0, 0], [11, 9]), ([11, 9], [4, 1]), ([15, 10], [1, 1]):
        plan.update(extend(table, prefixes, new_lens))
        for cache in caches:
            assert_like_eager(compiled, function, attn, plan, cache, *new_inputs(sum(new_lens), device))
    with torch.inference_mode():
        plan = attn.plan(nsa.Batch.verify(table, [16, 11], 2, parents=[-1, 0], page_size=PAGE_SIZE))
    other = nsa.SparseAttention(CONFIG, device=device)
    assert_like_eager(compiled, function, other, plan, caches[0], *new_inputs(4, device))
    assert counter.frame_count == 1


@every_backend
def test_pairs_outputs_sinks_and_absent_inputs(attn, table, device, backend):
    def function(attn, plan, cache, q, latent, index_q, index_k, index_weights, sink, picks, outs):
        pair = q[..., :128], q[..., 128:]
        attn.store(plan, cache, [latent[:, :128], latent[:, 128:]], None)
        attn.store(plan, cache, None, index_k)
        attn.store(plan, cache, None, None)
        assert attn.select(plan, cache, index_q, index_weights, out=picks) is picks
        first = attn.attend(plan, cache, pair, picks, sink=sink, out=outs[0], return_lse=True)
        second = attn(plan, cache, pair, None, index_q, None, index_weights, out=outs[1], return_lse=True)
        return first, second, attn.attend(plan, cache, pair, picks, out=pair[0])

    plan, cache = attn.plan(extend(table, [0, 0], [11, 9])), new_cache(device, latent_format="fp8_raw")
    picks = torch.zeros(20, 8, dtype=torch.int32, device=device)
    extras = torch.randn(2, device=device), picks, torch.zeros(2, 20, 2, 128, dtype=torch.bfloat16, device=device)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    assert_like_eager(compiled, function, attn, plan, cache, *new_inputs(20, device), *extras)


@every_backend
def test_a_cache_may_lack_a_tensor_and_inputs_may_need_gradients(attn, table, device, backend):
    def function(attn, plan, cache, q, latent, picks):
        attn.store(plan, cache, latent, None)
        return attn.attend(plan, cache, q, picks)

    rows = torch.zeros(PAGES * PAGE_SIZE, 144, dtype=torch.bfloat16, device=device)
    cache = nsa.Cache.wrap(CONFIG, rows, None, page_size=PAGE_SIZE, **PLAIN)
    q, latent = (tensor.requires_grad_() for tensor in new_inputs(5, device)[:2])
    arguments = attn, attn.plan(extend(table, [0], [5])), cache, q, latent, torch.arange(4, device=device).repeat(5, 1)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    assert_like_eager(compiled, function, *arguments)
    assert not compiled(*arguments).requires_grad and not rows.requires_grad


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("pooled", ["both", "index"])
def test_layers_may_share_one_buffer(attn, table, device, backend, pooled):
    def layers(pool):
        for latent, index in (layer.split([144, 32], 1) for layer in pool):
            latent = latent if pooled == "both" else latent.clone()
            yield nsa.Cache.wrap(CONFIG, latent, index, page_size=PAGE_SIZE, **PLAIN)

    pools = [torch.zeros(3, PAGES * PAGE_SIZE, 176, dtype=torch.bfloat16, device=device) for _ in range(2)]
    plan, counter = attn.plan(extend(table, [0, 0], [11, 9])), CompileCounterWithBackend(backend)
    compiled = torch.compile(in_parts, backend=counter, fullgraph=True, dynamic=True)
    for cache, twin in zip(*map(layers, pools), strict=True):
        inputs = new_inputs(20, device)
        assert_same(compiled(attn, plan, cache, *inputs), in_parts(attn, plan, twin, *inputs))
        assert_same((pools[0], cache.latent), (pools[1], twin.latent))
    assert counter.frame_count == 1


@every_backend
def test_a_tree_is_committed_once(attn, table, device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled, cache = torch.compile(commit, backend=counter, fullgraph=True), new_cache(device)
    for prefix in (4, 6):
        plan, result = tree_step(attn, table, prefix)
        attn(plan, cache, *new_inputs(6, device))
        before, twin = stored(cache), copy.deepcopy(cache)
        compiled(attn, plan, cache, result)
        commit(attn, plan, twin, result)
        for again in (compiled, commit):
            with pytest.raises(nsa.InputError, match="committed to it already"):
                again(attn, plan, cache, result)
        assert_same(stored(cache), stored(twin))
        assert not torch.equal(before[0], stored(cache)[0])
    with pytest.raises(nsa.InputError, match="result: expected this step's"):
        compiled(attn, tree_step(attn, table, 8)[0], cache, result)
    assert counter.frame_count == 1


def test_inductor_keeps_the_order_and_never_copies_the_cache(attn, table, device):
    def step(attn, plan, cache, result, *inputs):
        outputs = in_parts(attn, plan, cache, *inputs), attn(plan, cache, *inputs)
        attn.commit(plan, cache, result)
        return outputs

    (plan, result), cache, inputs = tree_step(attn, table, 4), new_cache(device), new_inputs(6, device)
    twin = copy.deepcopy(cache)
    got, (code,) = run_and_get_code(torch.compile(step, fullgraph=True), attn, plan, cache, result, *inputs)
    assert_same((got, stored(cache)), (step(attn, plan, twin, result, *inputs), stored(twin)))
    lines = "\n".join(line for line in code.splitlines() if not line.lstrip().startswith("#"))
    assert re.findall(r"ops\.portable_nsa\.(\w+)\.default\(", lines) == ["store", "select", "attend", "layer", "commit"]
    assert not re.search(r"empty_strided\w*\(.*uint8|copy_\(|clone", lines)


@every_backend
def test_bad_input_is_refused_by_name_and_stores_nothing(attn, table, device, backend):
    plan, cache = attn.plan(extend(table, [0], [5])), new_cache(device)
    q, *others = new_inputs(5, device)
    compiled = torch.compile(whole, backend=backend, fullgraph=True)
    with pytest.raises(nsa.InputError, match=r"q: expected .* shape \[any, 2, 144\]"):
        compiled(attn, plan, cache, q[..., :100], *others)
    with pytest.raises(nsa.InputError, match="expected a row for each of 5 tokens"):
        compiled(attn, plan, cache, *new_inputs(4, device))
    assert not cache.latent.any() and not cache.index.any()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_wrong_type_is_refused_by_name(attn, table, device, fullgraph):
    plan, cache, (q, *others) = attn.plan(extend(table, [0], [5])), new_cache(device), new_inputs(5, device)
    for arguments, message in [
        ((None, cache, q), "plan: expected a Plan"),
        ((plan, cache, (q, q, q)), "q: expected a tensor or a"),
        ((plan, cache, 1.5), "q: expected a"),
    ]:
        torch.compiler.reset()
        # In a full graph, Dynamo quotes an error that was raised while it traced.
        with pytest.raises(torch._dynamo.exc.Unsupported if fullgraph else nsa.InputError, match=message):
            torch.compile(whole, backend="eager", fullgraph=fullgraph)(attn, *arguments, *others)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_does_not_depend_on_its_original(table, device, duplicate):
    originals = [nsa.SparseAttention(CONFIG, device=device), new_cache(device)]
    attn, cache = map(duplicate, originals)
    originals.append(attn.plan(extend(table, [0], [5])))
    plan, alive = copy.copy(originals[-1]), [weakref.ref(each) for each in originals]
    originals.clear()
    assert not any(reference() for reference in alive)
    compiled = torch.compile(whole, backend="eager", fullgraph=True)
    assert_like_eager(compiled, whole, attn, plan, cache, *new_inputs(5, device))


def test_planning_and_accepting_break_a_graph_and_run_eagerly(attn, table, device):
    def step(attn, batch, cache, logits, *inputs):
        plan = attn.plan(batch)
        plan.update(batch)
        out = attn(plan, cache, *inputs)
        attn.commit(plan, cache, nsa.accept([[0, 1, 2]], logits, plan=plan))
        return out

    batch = nsa.Batch.verify(table, [4], 3, parents=[-1, 0, 0], page_size=PAGE_SIZE)
    inputs = torch.eye(5, device=device)[None, 2:], *new_inputs(3, device)
    assert_like_eager(torch.compile(step, backend="aot_eager"), step, attn, batch, new_cache(device), *inputs)


def test_operators_declare_what_they_mutate():
    cache = ["cache_latent", "cache_index"]
    expected = {"store": cache, "select": ["out", "blocks_out"], "attend": ["out"], "layer": [*cache, "out"]}
    expected |= {"commit": cache, "pool": ["state"]}
    for name, mutated in expected.items():
        operator = getattr(torch.ops.portable_nsa, name).default
        assert [argument.name for argument in operator._schema.arguments if argument.is_write] == mutated
        assert torch.Tag.cudagraph_unsafe in operator.tags


def test_eager_calls_never_load_the_compiler():
    script = """
import sys, torch, portable_nsa as nsa
config = nsa.Config.preset("glm-5", tp=8)
attn, cache = nsa.SparseAttention(config, device="cpu"), nsa.Cache.allocate(config, 1, device="cpu")
plan = attn.plan(nsa.Batch.decode(torch.zeros(1, 1, dtype=torch.int32), [0]))
attn.store(plan, cache, torch.ones(1, 576).bfloat16(), None)
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
