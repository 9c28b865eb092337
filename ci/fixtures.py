"""The fixture that tests/ and ci/hardware share."""

import functools
import sys

import pytest

_JIT = "portable_nsa.backends.cuda.jit.program"
_MODULES = tuple(f"portable_nsa.{part}." for part in ("runtime", "devices", "tables", "backends.cuda.hopper"))
_Memo = type(functools.cache(print))


@pytest.fixture
def forget():
    """The test inherits no device, provider, choice, program or warning, and leaves none. Call it to forget midway."""
    memos = set()  # kept, since the test's patches may still hide one when it ends

    def clear():
        owners = [module for name, module in list(sys.modules.items()) if name.startswith(_MODULES)]
        if jit := sys.modules.get(_JIT):
            owners.append(jit.Source)
            jit._broken.clear()
        memos.update(value for owner in owners for value in vars(owner).values() if isinstance(value, _Memo))
        for memo in memos:
            memo.cache_clear()

    clear()
    yield clear
    clear()
