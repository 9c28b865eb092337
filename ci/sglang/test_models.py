"""Each architecture's config passes SGLang's own parsers, and its own attention layers drive the plugin."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.batch_overlap import operations
from sglang.srt.batch_overlap import two_batch_overlap as tbo
from sglang.srt.model_executor.forward_batch_info import ForwardMode as Mode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import enable_breakable_cuda_graph

import portable_nsa as nsa
from portable_nsa.integrations.sglang import indexer as plugin_indexer
from portable_nsa.integrations.sglang import takeover, warmup

from . import launches, models
from .rank import DEVICE, DRAFTS
from .stack import Stack, offer
from .stand_ins import IS_OLD
from .steps import Graph, padding, split

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the checks run inside the layers, and read their results")
newer = pytest.mark.skipif(IS_OLD, reason="needs SGLang 1.0.1")
TBO = "--moe-a2a-backend=deepep", "--enable-two-batch-overlap"


@pytest.mark.parametrize("name", ["glm_moe_dsa", "longcat_flash"] if IS_OLD else models.NAMES)
def test_its_layers_select_and_attend_by_its_rules(load, name):
    stack = Stack(name, load(name, f"--chunked-prefill-size={256 if name == 'glm5_next' else 64}"))  # one page
    assert warmup.warm(stack.backend, stack.layers).keys() == {"plan", "store", "score", "topk", "attend"}
    stack.step(stack.batch(Mode.EXTEND, [0, 0], [models.TOPK - 1, 6]))  # within top-k, and ending inside a group
    stack.step(stack.batch(Mode.EXTEND, [models.TOPK - 1, 6], [38, 1]))
    stack.step(stack.batch(Mode.DECODE, [69, 7, 0], [1, 1, 1], rows=[1, 2, 0]))
    assert stack.sparse >= 30 * len(stack.layers)


@newer
def test_pooled_keys_outlive_rejected_drafts_in_a_graph(load):
    stack = Stack("glm5_next", load("glm5_next"))
    graph = Graph(stack, stack.backend, padding(stack, Mode.TARGET_VERIFY, 2, DRAFTS))
    stack.step(stack.batch(Mode.EXTEND, [0], [250]), stack.new_backend())  # as a draft's backends share a state
    for prefix in (250, 251, 254, 255, 259):  # over the end of a page
        graph.inputs = [stack.inputs(2 * DRAFTS)]
        graph.replay(stack.batch(Mode.TARGET_VERIFY, [prefix, 0], [DRAFTS] * 2, rows=[1, 0]))


@newer
def test_a_prefill_graph_pools_at_each_replay(load):
    stack = Stack("glm5_next", load("glm5_next"))
    stack.step(stack.batch(Mode.EXTEND, [0], [50]))
    batch, indexer = stack.batch(Mode.EXTEND, [50], [7]), stack.layers[0].indexer
    given = {"x": stack.inputs(8).x[0], "q_lora": torch.randn(8, 128).bfloat16(), "forward_batch": batch, "layer_id": 0}
    stack.backend.init_forward_metadata(batch)
    live = mock.patch.object(plugin_indexer, "get_tc_piecewise_forward_context", lambda: SimpleNamespace(**given))
    with enable_breakable_cuda_graph(), live, forward_context(ForwardContext(attn_backend=stack.backend)):
        picks = indexer(**given, positions=torch.arange(50, 58))
    assert (picks >= 0).sum(1).tolist() == [35, 32, 33, 34, 35, 32, 33, 0]


@newer
@pytest.mark.parametrize(
    ("mode", "new_lens", "first_half"),
    [(Mode.EXTEND, [3, 20, 5], 14), (Mode.EXTEND, [1], 0), (Mode.DECODE, [1] * 3, 1), (Mode.TARGET_VERIFY, [4] * 3, 4)],
)
def test_each_half_of_tbo_has_its_own_shared_picks(load, mode, new_lens, first_half):
    """The first layer selects for the whole step, as a dense one does. SGLang's executor interleaves the others."""
    stack, prefixes = Stack("glm_moe_dsa", load("glm_moe_dsa", *TBO, tp=4)), [70, 50, 60][: len(new_lens)]
    stack.step(stack.batch(Mode.EXTEND, [0] * len(prefixes), prefixes))
    backend, batch, stack.sparse = stack.new_tbo_backend(), stack.batch(mode, prefixes, new_lens), 0
    batch.dp_padding_mode = mock.Mock()
    halves = split(backend, batch).tbo_children
    assert (halves[0].tbo_parent_token_range, halves[1].tbo_padded_len % 4) == ((0, first_half), 0)
    backend.init_forward_metadata(batch)
    stack.forward(backend, batch, stack.inputs(sum(new_lens)), layers=slice(1))
    steps = [step for layer in stack.layers[1:] for step in _operations(layer)]
    hidden = stack.inputs(sum(new_lens)).x[0]
    inputs = [tbo._model_forward_filter_inputs(hidden, None, batch.positions, half, 0) for half in halves]
    with forward_context(ForwardContext(attn_backend=backend)):
        operations.execute_overlapped_operations(inputs, [steps[1:]] * 2, [0, 1])
    assert stack.sparse == sum(new_lens) * len(stack.layers)


def _operations(layer):
    """Attention's own two, between stand-ins for the decoder layer's."""

    def enter(state, hidden_states, positions, forward_batch, **_):
        offer(layer, hidden_states, forward_batch)
        state.update({"positions": positions, "forward_batch": forward_batch, "zero_allocator": None})
        state.hidden_states_after_comm_pre_attn = hidden_states

    def leave(state):
        state.pop("zero_allocator")
        hidden = state.pop("hidden_states_after_attn")
        return {"hidden_states": hidden} | {name: state.pop(name) for name in ("positions", "forward_batch")}

    pause = operations.YieldOperation()
    return pause, enter, layer.op_prepare, pause, layer.op_core, leave


def test_sglang_still_refuses_tbo_where_shared_picks_would_be_lost(plugin, tmp_path):
    """0.5.17 drops them between layers, and either release between a pipeline's stages."""
    with pytest.raises(ValueError, match="index-topk sharing"):
        models.runner("glm_moe_dsa", tmp_path, *TBO, *([] if IS_OLD else ["--pp-size=2"]))


@newer
@pytest.mark.parametrize(("name", "promised"), [("glm5_next", True), ("kimi_k31", False), ("mistral_large_4", False)])
def test_scales_are_not_promised_where_the_model_may_store_rows(load, name, promised):
    assert Stack(name, load(name)).backend.pools.latent(0).power_of_two_scales is promised


def test_deepseek_v4_is_refused_by_name(load):
    runner = load("glm_moe_dsa")
    runner.model_config.hf_config.architectures = ["DeepseekV4ForCausalLM"]
    with pytest.raises(nsa.UnsupportedError, match="DeepSeek-V4's family, which SGLang runs on its dsv4 backend"):
        takeover._load_model(id, runner)


@pytest.mark.skipif(not IS_OLD, reason="1.0.1 has them all")
def test_an_architecture_that_this_release_lacks_is_refused(plugin, tmp_path):
    arguments = launches.publish(launches.documented()["context limit"], tmp_path)
    arguments.get_model_config().hf_config.architectures = ["HYV4ForCausalLM"]
    with pytest.raises(nsa.UnsupportedError, match="does not run a HYV4ForCausalLM on its DSA backend"):
        takeover._load_model(id, SimpleNamespace(is_draft_worker=False, model_config=arguments.get_model_config()))
