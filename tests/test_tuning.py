"""`portable-nsa tune`, and the tables that it stores. The GPU is the CPU under another name."""

import contextlib
import dataclasses
import itertools
import json
import warnings
from unittest import mock

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.bench.workloads import WORKLOADS
from portable_nsa.cli import main
from portable_nsa.contract.formats import LATENT_FORMATS
from portable_nsa.devices import target
from portable_nsa.devices.target import Target
from portable_nsa.ops import Kernel, reads
from portable_nsa.reference.compare import Mismatch
from portable_nsa.runtime import dispatch, providers
from portable_nsa.runtime.providers import Provider
from portable_nsa.tables import files, shape
from portable_nsa.tables.table import Rule, Table
from portable_nsa.tuning import cells, trials
from portable_nsa.tuning.search import Outcome
from portable_nsa.tuning.trials import Candidate
from portable_nsa.tuning.workers import Failure, Workers

CARD, CPU = Target("cuda", "sm_77", 132, 99 << 10, "Made-up GPU"), torch.device("cpu")
CONFIG = nsa.Config.preset("glm-5", tp=8)
SLOW, WRONG, HANGS = (Provider(name.lower(), f"support.candidates:{name}") for name in ("SLOW", "WRONG", "HANGS"))
OWN = Provider("own", "support.candidates:OWN", native=True, general=True, tunable="support.candidates:OWN")


@pytest.fixture
def restart(forget, monkeypatch, tmp_path):
    """An unmeasured card with made-up providers and no tuning file. Call it to start a new process."""
    monkeypatch.setattr(target, "CPU", CARD)
    monkeypatch.setattr(providers, "PROVIDERS", [OWN, SLOW, WRONG, providers.REFERENCE])
    monkeypatch.setenv("PORTABLE_NSA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(dispatch.SELF_CHECK_VARIABLE, "0")
    monkeypatch.delenv(files.TUNING_VARIABLE, raising=False)
    return forget


def small(operation, config=CONFIG, latent_formats=("fp8",)):
    """The cells of the fewest tokens, with workloads that suit a CPU."""
    every = cells.cells(CARD, [config], latent_formats, ["fp8"])
    found = {cell.family: cell for cell in reversed(every) if cell.shape.operation == operation}
    return [cell._replace(workload=dataclasses.replace(cell.miniature(), capacity=None)) for cell in found.values()]


def attention(tokens=4, config=CONFIG, **options):
    """What `explain` says about attention, without the providers that are left out."""
    attn = nsa.SparseAttention(config, device="cpu", **options)
    plan = attn.plan(nsa.Batch.extend(torch.zeros(1, 64, dtype=torch.int32), [0], [tokens]))
    lines = attn.explain(plan, nsa.Cache.allocate(config, 1, device="cpu")).partition("attend: ")[2].splitlines()
    return [line.strip() for line in lines if not line.startswith("  not")]


def store(*entries):
    path = files.path(CARD)
    path.parent.mkdir(exist_ok=True)
    rules = [Rule({"operation": "attend", **when}, ranked, CARD.units, "") for when, ranked in entries]
    path.write_bytes(files.encode(CARD, rules))
    return path


def test_tune_survives_bad_candidates_and_auto_follows_what_it_stores(restart, monkeypatch, capsys):
    path = store(({"heads": 3}, {"wrong": None}))
    assert attention() == ["slow"]
    chosen = small("attend")
    monkeypatch.setattr(cells, "cells", lambda *_: chosen)
    assert main(["tune", "--device", "cpu", "--jobs", "2"]) == 0
    out, progress = capsys.readouterr()
    assert "Compiled 5 of 5" in progress and f"Stored in {path}" in out
    assert "own naps=-1: its process ended with status -9" in out and "wrong: Mismatch: output of token" in out
    (row,) = [line.split() for line in out.splitlines() if "1 x 4 tokens" in line]
    assert row[6] == "slow" and float(row[9]) > 1 and row[10:] == ["own", "naps=0"]
    assert [rule.providers for rule in files.stored(CARD).rules] == [
        {"own": {"naps": 0}, "slow": None, "wrong": None},
        {"wrong": None},  # another model's
    ]

    restart()
    assert attention() == attention(kernels="native") == ["own", f"tuned by {path}: naps 0"]
    assert attention(tokens=100) == attention(config=nsa.Config.preset("glm-5", tp=4)) == ["slow"]
    assert main(["info", "--device", "cpu"]) == 0
    assert f"Tuned by {path}, which has 2 rules." in capsys.readouterr().out
    monkeypatch.setenv(files.TUNING_VARIABLE, "0")
    restart()
    assert attention() == ["slow"]


def test_a_candidate_that_hangs_costs_only_its_own_turn():
    with contextlib.closing(Workers(CPU, timeout=1)) as workers:
        hangs = trials.rehearse, (Candidate(HANGS), small("attend"))
        assert list(workers.run([hangs], jobs=1)) == [(0, Failure("it took over 1 s"))]
        workers._timeout = 300
        assert list(workers.run([(str, ())], jobs=1)) == [(0, "cpu")]


@pytest.mark.parametrize("operation", ["score", "topk", "attend"])
def test_every_stage_is_checked_before_it_is_timed(operation, monkeypatch):
    right = providers.load(providers.REFERENCE, target.CPU)[operation].run
    spoilt = {
        "score": lambda call: right(dataclasses.replace(call, weights=call.weights.flip(1))),
        "topk": lambda call: right(dataclasses.replace(call, scores=-call.scores)),
        "attend": lambda call: right(dataclasses.replace(call, scale=1.1 * call.scale)),
    }
    for cell in small(operation):
        assert trials.measure(CPU, Candidate(providers.REFERENCE), cell, torch.inf) > 0
        with mock.patch.object(trials, "_kernel", return_value=Kernel(spoilt[operation])), pytest.raises(Mismatch):
            trials.measure(CPU, Candidate(providers.REFERENCE), cell, torch.inf)


@pytest.mark.parametrize("wrong_when", [True, False])
def test_a_kernel_that_may_replace_its_output_is_checked_both_ways(wrong_when):
    right = providers.load(providers.REFERENCE, target.CPU)["attend"].run

    @reads("may_replace_out")
    def spoilt(call):
        right(dataclasses.replace(call, scale=call.scale * (1.1 if call.may_replace_out == wrong_when else 1)))

    with mock.patch.object(trials, "_kernel", return_value=Kernel(spoilt)), pytest.raises(Mismatch):
        trials.measure(CPU, Candidate(providers.REFERENCE), next(iter(small("attend"))), torch.inf)


def test_a_long_and_hopeless_call_is_timed_only_once():
    (cell,) = small("attend", dataclasses.replace(CONFIG, topk=16))
    prefill = cell._replace(workload=dataclasses.replace(cell.workload, contexts=(128,), new=80))
    with mock.patch.object(trials, "time_us", return_value=0):
        assert trials.measure(CPU, Candidate(SLOW), prefill, best_us=10) > 1e5
        assert trials.measure(CPU, Candidate(SLOW), prefill, best_us=1e9) == 0


@pytest.mark.parametrize("operation", ["score", "topk", "attend"])
def test_the_triton_kernels_are_launched_with_a_tables_tiling(operation, device):
    pytest.importorskip("triton")
    config, portable = dataclasses.replace(CONFIG, topk=64), providers.find("portable")
    launch = providers.resolve(portable.tunable).candidates(target.CPU, (cell := small(operation, config)[0]).shape)[0]
    module = providers.resolve(f"portable_nsa.kernels.{operation}")
    with mock.patch.object(module, operation, wraps=getattr(module, operation)) as launched:
        assert trials.measure(device, Candidate(portable, tuple(launch.items())), cell, torch.inf) > 0
    tiling = getattr(launched.call_args.args[0], operation)(8, "fp8", False)
    assert {name: getattr(tiling, name) for name in launch} == launch


@pytest.mark.parametrize("units", [14, 48, 132, 304])
def test_each_call_of_a_model_lies_in_one_cell_and_each_workload_in_its_own(units):
    found = cells.cells(CARD._replace(units=units), [CONFIG], list(LATENT_FORMATS), ["fp8"])
    rules = [Rule(cell.when, {}, units, "") for cell in found]
    for rule, cell in zip(rules, found, strict=True):
        assert rule.covers(cell.shape, units) and sum(cell.workload.pages) <= cells.POOL_PAGES
    sizes = 1, 2, 3, 5, 11, 12, 66, 67, 132, 133, 5000, 1 << 17, shape.LARGEST
    for family, tokens, positions in itertools.product({cell.family for cell in found}, sizes, sizes):
        call = family._replace(tokens=tokens, drafts=tokens, positions=positions)
        assert sum(rule.covers(call, units) for rule in rules) == 1, call


def test_the_untuned_choice_stays_unless_it_is_clearly_beaten():
    vendor, own, other = Candidate(SLOW), Candidate(OWN), Candidate(OWN, (("naps", 0),))

    def ranking(*times):
        return Outcome(None, dict(zip((vendor, own, other), times, strict=True)), []).ranking

    assert ranking(100, 99, 98) == [vendor, own]
    assert ranking(100, 98, 96) == [own, vendor]
    assert ranking(100, 120, 90) == [other, vendor]


def test_under_batch_invariance_one_rule_serves_every_batch(restart):
    path = store(({"tokens": [1, 10]}, {"own": {"naps": 1}, "slow": None}), ({}, {"own": {"naps": 3}, "slow": None}))
    assert attention(4) == ["own", f"tuned by {path}: naps 1"]
    assert attention(4, batch_invariant=True) == attention(400, batch_invariant=True) == attention(400)
    rules = [Rule({"drafts": [1, 1]}, {"own": {"naps": 1}}, 132, ""), Rule({}, {"own": {"naps": 2}}, 132, "")]
    decode = shape.Shape("score", drafts=1, positions=9)
    assert [Table(rules, 132, invariant).launches("own")(decode)["naps"] for invariant in (False, True)] == [1, 2]


def test_a_provider_that_was_not_measured_keeps_its_place(restart):
    store(({}, {"own": None, "wrong": None}))
    assert attention() == ["slow"]


def test_a_tables_fastest_is_self_checked_at_set_up(restart, monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", [OWN._replace(ran_on=(CARD.arch,)), SLOW, WRONG])
    monkeypatch.delenv(dispatch.SELF_CHECK_VARIABLE)
    store(({}, {"wrong": None, "slow": None, "own": None}))
    with mock.patch.object(dispatch, "_self_check", return_value=None) as check:
        nsa.SparseAttention(CONFIG, device="cpu")
    assert [call.args[:2] for call in check.call_args_list] == [(WRONG, "attend")]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[:-30], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"naps": 0', '"naps": 7'), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "it is version 2"),
        (lambda text: text.replace("Made-up", "Other"), "another card"),
        (lambda text: text.replace(f'"{torch.__version__}"', '"1.0"'), "stale, as torch was 1.0 and is 2"),
    ],
)
def test_a_stale_or_damaged_file_is_set_aside_with_one_warning(restart, spoil, reason, capsys):
    path = store(({}, {"own": {"naps": 0}, "slow": None}))
    path.write_text(spoil(path.read_text()))
    with pytest.warns(RuntimeWarning, match=f"is set aside: .*{reason}") as caught:
        assert attention() == attention(batch_invariant=True) == ["slow"]
    assert len(caught) == 1
    assert main(["info", "--device", "cpu", "--json"]) == 0
    tuning = json.loads(capsys.readouterr().out)["tuning"]
    assert (tuning["file"], tuning["followed"]) == (str(path), False) and "is set aside" in tuning["summary"]


def test_each_set_of_versions_has_its_own_file(restart, monkeypatch):
    first = store(({}, {"own": None, "slow": None}))
    monkeypatch.setattr(files, "versions", lambda: {"torch": "9.0"})
    with pytest.warns(RuntimeWarning, match="stale"):
        assert attention() == ["slow"]
    second = store(({}, {"wrong": None, "slow": None}))
    restart()
    with warnings.catch_warnings(action="error"):
        assert attention() == ["wrong", f"tuned by {second}"] and first.exists()


def test_hoppers_table_covers_every_call_and_follows_the_cards_units():
    def launch(units, **facts):
        return Table(files.shipped("sm_90"), units).launches("hopper")(shape.Shape(**facts))

    sizes = itertools.product(("score", "topk", "attend"), (1, 9, 33, 999), LATENT_FORMATS, (1, 133, shape.LARGEST))
    assert all(launch(132, operation=o, heads=h, format=f, tokens=t) for o, h, f, t in sizes)
    assert [launch(units, operation="topk", tokens=100)["blocks"] for units in (132, 100, 99)] == [1, 1, 2]
    heads = WORKLOADS["9"].config.heads
    assert "many_heads" in launch(132, operation="attend", heads=heads, format="fp8", tokens=256)
    assert "many_heads" in launch(132, operation="attend", heads=heads, format="fp8_raw", tokens=256)
    assert "many_heads" not in launch(132, operation="attend", heads=heads, format="fp8", tokens=4)


def test_a_model_with_further_rules_is_measured_as_its_kernels_see_it(restart, monkeypatch):
    monkeypatch.setattr(cells, "cells", asked := mock.Mock(side_effect=nsa.InputError("far enough")))
    assert main(["tune", "--device", "cpu", "--jobs", "1", "--model", "deepseek-v4", "--tp", "4"]) == 2
    assert asked.call_args.args[1] == [nsa.Config(heads=16, index_heads=64, scale=512**-0.5, topk=512, rope_dim=0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "tune needs a GPU"),
        (["--tp", "7"], "tp: expected a divisor"),
        (["--model", "nowhere"], "--model: expected"),
        (["--timeout", "0"], "--timeout: expected"),
    ],
)
def test_bad_requests_are_refused_in_one_line(options, message, capsys):
    assert main(["tune", "--device", "cpu", *options]) == 2
    assert message in capsys.readouterr().err
