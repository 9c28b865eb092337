"""Parses a kernel's assembly text."""

import json
import re
from typing import Any, NamedTuple

_FIRST_ACCUMULATOR = 256  # a0 is kept after v255
_NAMED = {"vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "m0": (124, 1)}
_NAMED |= {"exec": (126, 2), "exec_lo": (126, 1), "exec_hi": (127, 1)}
_FLAGS = {"offen", "lds", "sc0", "sc1", "nt", "clamp", "row_mirror", "row_half_mirror"}
_TIMING_ONLY = {"s_waitcnt", "s_nop", "s_setprio", "s_sleep", "buffer_wbl2", "buffer_inv"}
_ENCODING = re.compile(r"_(e32|e64|dpp|sdwa)$")
_REGISTERS = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_WRAPPED = re.compile(r"(neg|abs|sext)\((.*)\)")
_ARGUMENT = re.compile(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)")


class Operand(NamedTuple):
    kind: str  # "scalar", "vector", "constant" or "name", such as a label or `off`
    value: Any  # the first register's number, the constant, or the name
    count: int = 1  # of registers
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    def part(self, first: int, count: int = 1) -> "Operand":
        """Some of its registers. A constant stands for itself in each."""
        return self if self.kind == "constant" else self._replace(value=self.value + first, count=count)


class Instruction(NamedTuple):
    opcode: str  # without the suffix that names its encoding
    operands: list[Operand]
    modifiers: dict[str, Any]
    text: str


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]
    directives: dict[str, int]  # the kernel descriptor's, without their `.amdhsa_`
    arguments: list[Argument]


def parse(assembly: str) -> Program:
    instructions, labels = [], {}
    for line in assembly[: assembly.index(".rodata")].splitlines():
        text = line.partition(";")[0].strip()
        if text.endswith(":"):
            labels[text[:-1]] = len(instructions)
        elif text and not text.startswith(".") and text.split()[0] not in _TIMING_ONLY:
            instructions.append(parse_instruction(text))
    directives = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", assembly)}
    arguments = [Argument(int(offset), int(size), kind) for offset, size, kind in _ARGUMENT.findall(assembly)]
    return Program(instructions, labels, directives, arguments)


def parse_instruction(text: str) -> Instruction:
    opcode, *words = re.sub(r"hwreg\(.*\)", lambda field: field[0].replace(" ", ""), text).replace(", ", " ").split()
    operands, modifiers = [], {}
    for word in words:
        if word in _FLAGS:
            modifiers[word] = True
        elif match := re.fullmatch(r"(\w+):(.+)", word):
            modifiers[match[1]] = _setting(match[2])
        else:
            operands.append(operand(word))
    return Instruction(_ENCODING.sub("", opcode), operands, modifiers, " ".join(text.split()))


def operand(word: str) -> Operand:
    if re.fullmatch(r"-?\d+\.\d+", word):
        return Operand("constant", float(word))
    if re.match(r"-?\d", word):
        return Operand("constant", int(word, 0))
    if word.startswith("-"):
        return operand(word[1:])._replace(negate=True)
    if word.startswith("|"):
        return operand(word.strip("|"))._replace(absolute=True)
    if match := _WRAPPED.fullmatch(word):
        field = {"neg": "negate", "abs": "absolute", "sext": "sign_extend"}[match[1]]
        return operand(match[2])._replace(**{field: True})
    if word in _NAMED:
        return Operand("scalar", *_NAMED[word])
    if match := _REGISTERS.fullmatch(word):
        first, last = int(match[2] or match[3]), int(match[2] or match[4])
        start = first + _FIRST_ACCUMULATOR * (match[1] == "a")
        return Operand("scalar" if match[1] == "s" else "vector", start, last - first + 1)
    return Operand("name", word)


def _setting(word: str) -> Any:
    if word.startswith("["):
        return json.loads(word)
    return int(word, 0) if re.match(r"-?\d", word) else word


VCC, EXEC, M0 = map(operand, ("vcc", "exec", "m0"))
