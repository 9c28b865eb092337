"""Writes wgmma.cuh. The instruction names each accumulator register, so its wrappers are generated, not typed."""

import functools


@functools.cache
def header() -> str:
    """Overloads of `wgmma_TYPE(d, a, b, accumulate)`: d[64 x N] (+)= a[64 x K] b[K x N], N being twice d's length.

    `a` is four registers or a descriptor, and `b` a descriptor. Both have K innermost, but `_n_major` reads a `b`
    that has N innermost.
    """
    kinds = "e4m3", "f16", "bf16"
    wrappers = [_wrapper(kind, columns, registers=False) for kind in kinds for columns in range(16, 129, 16)]
    for columns in range(16, 65, 16):
        wrappers += [_wrapper(kind, columns, registers=True) for kind in ("f16", "bf16")]
        wrappers.append(_wrapper("f16", columns, registers=True, n_major=True))
    for kind in ("f16", "bf16"):
        wrappers += [_wrapper(kind, 256, registers=registers, n_major=True) for registers in (True, False)]
    return "#pragma once\n" + "".join(wrappers)


def _wrapper(kind: str, columns: int, *, registers: bool, n_major: bool = False) -> str:
    count = columns // 2
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if registers else ['"l"(a)']
    b = count + len(a_inputs)
    a_operand = _register_list(count, b) if registers else f"%{count}"
    transposes = "" if kind == "e4m3" else f"{'' if registers else ', 0'}, {n_major:d}"
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    shape = f"m64n{columns}k{32 if kind == 'e4m3' else 16}"
    return f"""
__device__ __forceinline__ void wgmma_{kind}{"_n_major" if n_major else ""}(
    float (&d)[{count}], {"const u32 (&a)[4]" if registers else "u64 a"}, u64 b, int accumulate) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0; wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} "
               "{_register_list(0, count)}, {a_operand}, %{b}, p, 1, 1{transposes}; }}"
               : {outputs}
               : {", ".join(a_inputs)}, "l"(b), "r"(accumulate));
}}
"""


def _register_list(start: int, stop: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(start, stop)) + "}"
