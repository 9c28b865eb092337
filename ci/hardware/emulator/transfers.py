"""Loads, stores and atomics, on global memory, LDS and scratch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .assembly import M0, Instruction, Operand
from .memory import Buffer, GlobalMemory
from .table import instruction
from .wave import I32, I64, LANE, LANES, TYPES, U16, U32, Wave

_CACHE_HINTS = ("sc0", "sc1", "nt")
_MASKED = 1 << 31
_WORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_LOADS = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2} | _WORDS
_STORES = {"byte": 1, "byte_d16_hi": 1, "short": 2, "short_d16_hi": 2} | _WORDS
_LDS_WORDS = {f"b{bits}": bits // 8 for bits in (32, 64, 96, 128)}
_LDS_LOADS = {"u8": 1, "i8": 1, "u16": 2, "i16": 2} | _LDS_WORDS
_LDS_STORES = {"b8": 1, "b8_d16_hi": 1, "b16": 2, "b16_d16_hi": 2} | _LDS_WORDS
_SIGNED = ("sbyte", "sshort", "i8", "i16")
_ATOMICS: dict[str, tuple[str, Callable[..., np.ndarray]]] = {
    "add": ("u32", np.add),
    "add_f32": ("f32", np.add),
    "or": ("u32", np.bitwise_or),
    "smax": ("i32", np.maximum),
    "umax": ("u32", np.maximum),
    "smin": ("i32", np.minimum),
    "umin": ("u32", np.minimum),
}


class Access(NamedTuple):
    memory: Buffer | GlobalMemory
    lanes: np.ndarray  # bool [groups, LANES]: those that take part
    addresses: np.ndarray  # of those lanes


def _in_lds(wave: Wave, addresses: np.ndarray, size: int) -> Access:
    groups = wave.active.nonzero()[0]
    offsets = np.broadcast_to(addresses, wave.active.shape)[wave.active].astype(I64)
    return Access(wave.lds, wave.active, wave.lds.locate(groups, offsets, size) if len(groups) else offsets)


def _access(wave: Wave, step: Instruction, address: list[Operand], size: int) -> Access:
    """`address` is a global, buffer or scratch instruction's operands other than its data."""
    space, lanes, offset = step.opcode.partition("_")[0], wave.active, step.modifiers.get("offset", 0)

    def term(operand: Operand) -> np.ndarray:
        if operand.kind == "name":
            return np.zeros(lanes.shape, I64)
        return wave.read_lanes(operand, I64 if operand.count == 2 else U32).astype(I64)

    if space == "buffer":
        descriptor, offsets = address[1], term(address[0]) + offset
        # A lane past the descriptor's size reads 0 and writes nothing. Triton masks that way, with one offset; a lane
        # with any other has strayed, and is kept so that it faults.
        lanes = lanes & ((offsets + size <= wave.read(descriptor.part(2))) | (offsets - offset != _MASKED))
        offsets = offsets.astype(I32)
        addresses = (term(descriptor.part(0, 2)) & (1 << 48) - 1) + term(address[2]) + offsets
    else:
        addresses = term(address[0]) + term(address[1]) + offset
    if wave.meter:  # each lane has a scratch of its own
        wave.meter.note_access(lanes, LANE if space == "scratch" else addresses, size)
    if space == "scratch" and lanes.any():
        return Access(wave.scratch, lanes, wave.scratch.locate(np.flatnonzero(lanes), addresses[lanes], size))
    return Access(wave.memory, lanes, addresses[lanes])


def _fetch(access: Access, size: int) -> np.ndarray:
    """uint8 [groups, LANES, size], with 0 for the other lanes."""
    data = np.zeros((*access.lanes.shape, size), np.uint8)
    if len(access.addresses):
        data[access.lanes] = access.memory.load(access.addresses, size)
    return data


def _fill(wave: Wave, target: Operand, data: np.ndarray, kind: str = "") -> None:
    size = data.shape[2]
    words = data.view(U32) if size >= 4 else data.view(f"{'i' if kind in _SIGNED else 'u'}{size}").astype(U32)
    np.copyto(wave.registers(target), words.transpose(2, 0, 1), where=wave.active)


def _store(wave: Wave, access: Access, source: Operand, size: int, kind: str = "") -> None:
    if len(access.addresses):
        data = np.ascontiguousarray(wave.registers(source).transpose(1, 2, 0)[access.lanes]).view(np.uint8)
        first = 2 * kind.endswith("_d16_hi")
        access.memory.store(access.addresses, data[:, first : first + size])


def _spaces(action: str, kinds: dict[str, int]) -> list[str]:
    return [f"{space}_{action}_{kind}" for space in ("global", "buffer", "scratch") for kind in kinds]


@instruction(
    *_spaces("load", _LOADS),
    *(f"global_load_lds_{kind}" for kind in _WORDS),
    modifiers=("offset", "offen", "lds", *_CACHE_HINTS),
)
def _load(wave: Wave, step: Instruction) -> None:
    kind = step.opcode.rpartition("_")[2]
    size = _LOADS[kind]
    if "lds" in step.modifiers or "_lds_" in step.opcode:
        data = _fetch(_access(wave, step, step.operands, size), size)
        places = _in_lds(wave, wave.read(M0) + step.modifiers.get("offset", 0) + LANE * max(size, 4), size)
        if len(places.addresses):
            wave.lds.store(places.addresses, data[places.lanes])
    else:
        _fill(wave, step.operands[0], _fetch(_access(wave, step, step.operands[1:], size), size), kind)


@instruction(*_spaces("store", _STORES), modifiers=("offset", "offen", *_CACHE_HINTS))
def _store_outside(wave: Wave, step: Instruction) -> None:
    kind, address = step.opcode.split("_", 2)[2], list(step.operands)
    source = address.pop(0 if step.opcode.startswith("buffer") else 1)
    _store(wave, _access(wave, step, address, _STORES[kind]), source, _STORES[kind], kind)


@instruction(
    *(f"{space}_atomic_{kind}" for space in ("global", "buffer") for kind in _ATOMICS),
    modifiers=("offset", "offen", *_CACHE_HINTS),
)
def _atomic(wave: Wave, step: Instruction) -> None:
    """With sc0 it returns the old values."""
    name, combine = _ATOMICS[step.opcode.split("_", 2)[2]]
    returns, is_buffer = "sc0" in step.modifiers, step.opcode.startswith("buffer")
    address = step.operands[int(returns and not is_buffer) :]
    source = address.pop(0 if is_buffer else 1)
    access, old = _access(wave, step, address, 4), np.zeros(wave.active.shape, TYPES[name])
    values = wave.read(source, TYPES[name])
    for lane, place in zip(map(tuple, np.argwhere(access.lanes)), access.addresses[:, None], strict=True):
        before = access.memory.load(place, 4).view(TYPES[name])
        access.memory.store(place, combine(before, values[lane]).view(np.uint8))
        old[lane] = before.item()
    if returns:
        wave.write(step.operands[0], old)


@instruction("s_load_dword", *(f"s_load_dwordx{count}" for count in (2, 4, 8, 16)), modifiers=["offset"])
def _load_scalars(wave: Wave, step: Instruction) -> None:
    target, base, offset = step.operands
    addresses = wave.read(base, I64) + wave.read(offset) + step.modifiers.get("offset", 0) & ~3
    if wave.meter:
        wave.meter.note_access(wave.running, addresses, 4 * target.count)
    data = _fetch(Access(wave.memory, wave.running, addresses[wave.running]), 4 * target.count)
    np.copyto(wave.registers(target), data.view(U32).transpose(2, 0, 1), where=wave.running)


def _lds_access(wave: Wave, address: Operand, offset: int, size: int) -> Access:
    return _in_lds(wave, wave.read(address) + offset, size)  # the sum wraps, and the compiler counts on it


@instruction(*(f"ds_read_{kind}" for kind in _LDS_LOADS), modifiers=["offset"])
def _read_lds(wave: Wave, step: Instruction) -> None:
    kind = step.opcode.removeprefix("ds_read_")
    access = _lds_access(wave, step.operands[1], step.modifiers.get("offset", 0), _LDS_LOADS[kind])
    _fill(wave, step.operands[0], _fetch(access, _LDS_LOADS[kind]), kind)


@instruction("ds_read_b64_tr_b16", "ds_read_b64_tr_b8", modifiers=["offset"])
def _read_lds_transposed(wave: Wave, step: Instruction) -> None:
    """Each 16 lanes read a matrix of 16 columns, row after row, and receive a column each."""
    data = _fetch(_lds_access(wave, step.operands[1], step.modifiers.get("offset", 0), 8), 8)
    matrices = data.view(U16 if step.opcode.endswith("16") else np.uint8).reshape(len(data), LANES // 16, -1, 16)
    _fill(wave, step.operands[0], np.ascontiguousarray(matrices.swapaxes(2, 3)).view(np.uint8).reshape(data.shape))


@instruction(*(f"ds_write_{kind}" for kind in _LDS_STORES), modifiers=["offset"])
def _write_lds(wave: Wave, step: Instruction) -> None:
    kind = step.opcode.removeprefix("ds_write_")
    access = _lds_access(wave, step.operands[0], step.modifiers.get("offset", 0), _LDS_STORES[kind])
    _store(wave, access, step.operands[1], _LDS_STORES[kind], kind)


@instruction(
    *(f"ds_{action}2{far}_{kind}" for action in ("read", "write") for far in ("", "st64") for kind in ("b32", "b64")),
    modifiers=["offset0", "offset1"],
)
def _transfer_two(wave: Wave, step: Instruction) -> None:
    reads, size = "read" in step.opcode, _LDS_WORDS[step.opcode[-3:]]
    unit = size * (64 if "st64" in step.opcode else 1)
    offsets = (unit * step.modifiers.get(name, 0) for name in ("offset0", "offset1"))
    accesses = [_lds_access(wave, step.operands[reads], offset, size) for offset in offsets]
    if reads:
        _fill(wave, step.operands[0], np.concatenate([_fetch(access, size) for access in accesses], axis=2))
    else:
        for access, source in zip(accesses, step.operands[1:], strict=True):
            _store(wave, access, source, size)
