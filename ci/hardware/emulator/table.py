"""The table of instructions, which the modules of each unit fill."""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .assembly import Instruction
from .wave import Wave

Execute = Callable[[Wave, Instruction], None]

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Definition(NamedTuple):
    execute: Execute
    modifiers: frozenset[str]  # those that it understands


DEFINITIONS: dict[str, Definition] = {}


def instruction(*opcodes: str, modifiers: Iterable[str] = ()) -> Callable[[Execute], Execute]:
    def define(execute: Execute) -> Execute:
        for opcode in opcodes:
            assert opcode not in DEFINITIONS, opcode
            DEFINITIONS[opcode] = Definition(execute, frozenset(modifiers))
        return execute

    return define
