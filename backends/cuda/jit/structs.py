"""A kernel's parameters, declared once. The C struct is generated from the declaration, and filled by name."""

import functools
import operator
import re
import struct
from collections.abc import Callable
from typing import Any

from torch import Tensor

_MEMBER = re.compile(r"(?P<kind>.+?) (?P<names>(?:\w+, )*\w+)(?:\[(?P<length>\d+)\])?")
_SCALARS = {"i64": ("q", 8), "float": ("f", 4), "TensorMap": ("128s", 64)}  # the code for `struct`, and the alignment


class Struct:
    """`members` is C. Its types are pointers, `_SCALARS`, arrays of u64, and the `nested` structs.

    A member that is no number takes bytes, and b"" stands for zeros. The compiler checks each offset that is packed.
    """

    def __init__(self, name: str, members: str, *nested: "Struct") -> None:
        self.name, self.alignment = name, 1
        self.names: list[str] = []
        kinds = _SCALARS | {each.name: (f"{each.size}s", each.alignment) for each in nested}
        layout, checks = "=", ""
        for member in filter(None, (_MEMBER.fullmatch(text.strip()) for text in members.split(";"))):
            if member["length"]:
                code, alignment = f"{8 * int(member['length'])}s", 8
            else:
                code, alignment = ("Q", 8) if member["kind"].endswith("*") else kinds[member["kind"]]
            for field in member["names"].split(", "):
                layout += f"{-struct.calcsize(layout) % alignment}x"
                # NVRTC 12 has no offsetof.
                checks += f"static_assert(__INTADDR__(&(({name}*)0)->{field}) == {struct.calcsize(layout)});\n"
                layout, self.alignment = layout + code, max(self.alignment, alignment)
                self.names.append(field)
        self._packed = struct.Struct(f"{layout}{-struct.calcsize(layout) % self.alignment}x")
        self.size: int = self._packed.size
        self.declaration = f"struct {name} {{{members}}};\n{checks}static_assert(sizeof({name}) == {self.size});\n"

    def pack(self, **values: Any) -> bytes:
        return self.packer(**values)()

    def packer(self, *varying: str, **fixed: Any) -> Callable[..., bytes]:
        """A function of the `varying` fields, in that order, which is quick enough to call for each launch."""
        in_order, values, pack = self._order(*varying, *fixed), tuple(fixed.values()), self._packed.pack
        return lambda *now: pack(*in_order(now + values))

    @functools.cache  # noqa: B019 - structs last as long as the process
    def _order(self, *given: str) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        if sorted(given) != sorted(self.names):
            raise TypeError(f"{self.name}: expected the fields {self.names}, got {given}")
        return operator.itemgetter(*map(given.index, self.names))


def strides(tensor: Tensor | None, first: str, second: str | None = None) -> dict[str, int]:
    """A tensor's leading strides, as members of these names."""
    steps = (0, 0) if tensor is None else tensor.stride()
    return {first: steps[0], second: steps[1]} if second else {first: steps[0]}
