"""A wave's registers.

One `Wave` is the same wave of several workgroups, which is what makes NumPy fast enough. So a scalar register is an
array [groups, 1], and a vector register [groups, LANES]. Writes reach only the groups that are `running`.
"""

import functools

import numpy as np

from .assembly import EXEC, Operand
from .costs import Meter
from .faults import UnknownInstruction
from .memory import GlobalMemory, Private

LANES = 64
LANE = np.arange(LANES)
TYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)}
TYPES |= {f"b{bits}": TYPES[f"u{bits}"] for bits in (16, 32, 64)}
U16, U32, U64, I16, I32, I64, F16, F32 = (TYPES[name] for name in "u16 u32 u64 i16 i32 i64 f16 f32".split())  # noqa: SIM905
_POISON = 0x7FC07E01  # NaN as fp32, and in either half as fp16 or bf16


class Wave:
    def __init__(self, arch: str, groups: int, memory: GlobalMemory, lds: Private, scratch_bytes: int) -> None:
        self.arch, self.memory, self.lds = arch, memory, lds
        self.scratch = Private("scratch", groups * LANES, scratch_bytes)
        self.meter: Meter | None = None
        self.scalars = np.full((128, groups, 1), _POISON, U32)
        self.vectors = np.full((512, groups, LANES), _POISON, U32)
        self.scc = np.zeros((groups, 1), bool)
        self.saturates = False  # the mode in which a narrowed value overflows to the largest finite one
        self.scalars[EXEC.value :] = 0xFFFFFFFF
        self.run_only(np.ones(groups, bool))

    def run_only(self, groups: np.ndarray) -> None:
        self.running = groups[:, None]
        self._note_exec()

    def read(self, operand: Operand, dtype: np.dtype = U32) -> np.ndarray:
        """A view where possible, so a caller that writes twice reads everything into new arrays first."""
        if operand.kind == "constant":
            values = _constant(repr(operand.value), dtype)
        else:
            words = self.registers(operand)
            if dtype.itemsize == 8:
                values = (words[0] | words[1].astype(U64) << 32).view(dtype)
            else:
                values = (words[0] if dtype.itemsize == 4 else words[0].astype(U16)).view(dtype)
        return signed(operand, values)

    def read_lanes(self, operand: Operand, dtype: np.dtype = U32) -> np.ndarray:
        return np.broadcast_to(self.read(operand, dtype), self.active.shape)

    def write(self, operand: Operand, values: np.ndarray, where: np.ndarray | None = None) -> None:
        """By default to the active lanes. A 16-bit value is zero-extended."""
        if where is None:
            where = self.active if operand.kind == "vector" else self.running
        words, bits = self.registers(operand), as_bits(values)
        if len(words) != (bits.itemsize + 3) // 4:
            raise UnknownInstruction(f"a result of {bits.dtype} for {len(words)} registers")
        high = bits >> 32 if len(words) == 2 else None
        np.copyto(words[0], bits, "unsafe", where)
        if high is not None:
            np.copyto(words[1], high, "unsafe", where)
        if operand.kind == "scalar" and operand.value >= EXEC.value:
            self._note_exec()

    def registers(self, operand: Operand) -> np.ndarray:
        if operand.kind not in ("scalar", "vector"):
            raise UnknownInstruction(f"the operand {operand.value}")
        file = self.vectors if operand.kind == "vector" else self.scalars
        return file[operand.value : operand.value + operand.count]

    def read_mask(self, operand: Operand) -> np.ndarray:
        """A pair of scalar registers as a bool for each lane."""
        return np.unpackbits(self.read(operand, U64).view(np.uint8), axis=1, bitorder="little").view(bool)

    def write_mask(self, operand: Operand, lanes: np.ndarray) -> None:
        self.write(operand, np.packbits(lanes & self.active, axis=1, bitorder="little").view(U64))

    def set_scc(self, values: np.ndarray) -> None:
        np.copyto(self.scc, values, where=self.running)

    def _note_exec(self) -> None:
        self.active = self.read_mask(EXEC) & self.running


def as_bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def signed(operand: Operand, values: np.ndarray) -> np.ndarray:
    """Applies an operand's `|x|` and `-x`, which act on the sign bit whatever the type."""
    if not (operand.absolute or operand.negate):
        return values
    bits, sign = as_bits(values), 1 << 8 * values.itemsize - 1
    bits = bits & sign - 1 if operand.absolute else bits
    return (bits ^ sign if operand.negate else bits).view(values.dtype)


@functools.cache
def _constant(text: str, dtype: np.dtype) -> np.ndarray:
    """A float constant has the operand's width. The key is text, because 1 and 1.0 are equal and their bits are not."""
    if "." in text:
        return np.full((1, 1), float(text), f"f{dtype.itemsize}").view(dtype)
    if dtype == TYPES["f64"] and 64 < int(text) < 1 << 32:  # a literal is the high word
        return np.full((1, 1), int(text) << 32, U64).view(dtype)
    return np.full((1, 1), int(text) % (1 << 8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)
