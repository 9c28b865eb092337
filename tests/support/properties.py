"""What the property tests share."""

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from portable_nsa.conformance.subject import Subject
from portable_nsa.ops import OPERATIONS


def for_all(check, device, kernels, *, examples, slow_examples):
    """Calls `check(draw, subject)` on seeded examples: fewer, and unshrunk, in the interpreter and on a GPU."""
    quick = kernels == "reference" and device.type == "cpu"

    @settings(
        max_examples=examples if quick else slow_examples,
        phases=[Phase.generate, Phase.shrink] if quick else [Phase.generate],
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def holds(data):
        generator = torch.Generator(device).manual_seed(data.draw(st.integers(0, 999)))
        check(data.draw, Subject(device, dict.fromkeys(OPERATIONS, kernels), generator, graph=False))

    holds()
