"""Providers for `tune` to measure on a CPU: the reference, slowed or spoilt. Worker processes import this."""

import os
import signal
import time
from types import SimpleNamespace

from portable_nsa.devices import target
from portable_nsa.ops import Kernel
from portable_nsa.reference import provider as reference

RIGHT = reference.load(target.CPU)
STAGES = ("score", "topk", "attend")


def _attend(after):
    def run(call):
        RIGHT["attend"].run(call)
        after(call)

    return SimpleNamespace(load=lambda _: {"attend": Kernel(run)})


def _tuned(_, launches):
    def run(call):
        launch = launches(SimpleNamespace(operation="attend")) or {"naps": 2}
        if launch["naps"] < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.15 * launch["naps"])
        RIGHT["attend"].run(call)

    return {**RIGHT, "attend": Kernel(run)}


SLOW = _attend(lambda call: time.sleep(0.15))
WRONG = _attend(lambda call: call.out.mul_(1.02))
HANGS = _attend(lambda call: time.sleep(600))
OWN = SimpleNamespace(
    load=lambda card: _tuned(card, lambda shape: None),
    tuned=_tuned,
    candidates=lambda _, shape: [{"naps": -1}, {"naps": 0}] * (shape.operation == "attend"),
)
