"""The emulator agrees with torch on small kernels, and catches planted faults."""

import re

import pytest
import torch
import triton
import triton.language as tl

from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.devices import target
from portable_nsa.reference.compare import Mismatch

from . import emulator
from .cards import CARDS
from .emulator import machine


@triton.jit
def gather(values, indices, out, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(out + lanes, tl.load(values + tl.load(indices + lanes)))


@triton.jit
def product(left, right, out, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + places, tl.dot(tl.load(left + places), tl.load(right + places)))


@triton.jit
def collatz_steps(starts, out):
    value, steps = tl.load(starts + tl.program_id(0)), 0
    while value != 1:
        value, steps = tl.where(value % 2 == 0, value // 2, 3 * value + 1), steps + 1
    tl.store(out + tl.program_id(0), steps)


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "fp8"])
def test_matrix_products_are_exact_on_small_integers(emulated, dtype, side):
    left, right = torch.randint(-8, 9, (2, 128, 128), generator=torch.Generator().manual_seed(0)).float()
    out, dtype = torch.empty(128, 128), getattr(torch, dtype, target.CPU.fp8)
    product[(1,)](left.to(dtype), right.to(dtype), out, 128, matrix_instr_nonkdim=side)
    assert f"_{side}x{side}x" in emulated[0][0].asm["amdgcn"]
    assert torch.equal(out, left @ right)


def test_workgroups_that_branch_apart_keep_their_own_results(emulated):
    out = torch.zeros(40, dtype=torch.int64)
    collatz_steps[(40,)](torch.tensor([1, 2, 3, 6, 27] * 8), out)
    assert out.tolist() == [0, 1, 7, 8, 111] * 8


def test_a_product_s_counts_are_those_of_its_arithmetic(emulated):
    left, right, out = *torch.ones(2, 128, 128).half(), torch.empty(128, 128)
    product[(3,)](left, right, out, 128, matrix_instr_nonkdim=16, num_warps=4)
    counts, depth = emulator.count(CARDS["gfx950"], *emulated[0]), {"gfx950": 32, "gfx942": 16}[target.CPU.arch]
    assert counts.instructions["matrix"] == 3 * 128**3 / (16 * 16 * depth) == counts.unit_cycles["matrix"] / 16
    assert counts.unit_cycles["lds"] >= 3 * 4 * 2 * (left.nbytes + right.nbytes) / 256
    # Beyond the matrices, each wave reads only its arguments.
    assert 0 <= counts.bytes - 3 * (left.nbytes + right.nbytes + out.nbytes) <= 3 * 4 * 64
    # Twelve waves on a whole card take as long as one, and on one compute unit as long as three.
    assert counts.cycles == sum(counts.unit_cycles.values()) / 12 and counts.occupancy == 1
    assert emulator.count(CARDS["gfx950"]._replace(units=1), *emulated[0]).cycles == 3 * counts.cycles


def test_counts_follow_each_workgroup_s_branches_and_a_sample_is_scaled(emulated):
    def scalar_instructions(starts, sample=None):
        collatz_steps[(len(starts),)](torch.tensor(starts), torch.zeros(len(starts), dtype=torch.int64))
        return emulator.count(CARDS["gfx950"], *emulated[-1], sample).instructions["scalar"]

    one, two, three = (scalar_instructions([start]) for start in (2, 4, 8))
    assert three - two == two - one > 0
    assert scalar_instructions([2, 8] * 20) == 20 * (one + three) == scalar_instructions([2] * 20 + [8] * 20, sample=2)


@triton.jit
def narrow(values, out, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(out + lanes, tl.load(values + lanes).to(tl.float8e4nv))


def test_narrowing_to_fp8_rounds_to_even_and_saturates(emulated):
    if target.CPU.arch != "gfx950":
        pytest.skip("only gfx950 has the instruction")
    values, out = (
        torch.linspace(-10, 10, 1024).exp2() * (-1) ** torch.arange(1024),
        torch.empty(1024).to(target.CPU.fp8),
    )
    narrow[(1,)](values, out, 1024)
    assert "v_cvt_scalef32_pk_fp8_f32" in emulated[0][0].asm["amdgcn"]
    assert torch.equal(out.float(), values.clamp(-448, 448).to(out.dtype).float())


@triton.jit
def clamp(values, out, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    given = [tl.load(values + lanes)]
    tl.store(out + lanes, tl.inline_asm_elementwise("v_med3_f32 $0, $1, -2.0, 2.0", "=v,v", given, tl.float32, True, 1))


def test_a_median_clamps_and_takes_nan_as_the_least(emulated):
    values, out = torch.linspace(-8, 8, 256), torch.empty(256)
    values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    clamp[(1,)](values, out, 256)
    assert torch.equal(out, values.nan_to_num(-2).clamp(-2, 2))


def test_a_loop_that_never_ends_raises(emulated, monkeypatch):
    monkeypatch.setattr(machine, "MOST_BLOCKS", 500)
    with pytest.raises(emulator.Hang):
        collatz_steps[(1,)](torch.tensor([0]), torch.zeros(1, dtype=torch.int64))


@pytest.mark.parametrize("stray", [64, -1, 1 << 20])
def test_a_read_outside_a_tensor_raises_even_inside_its_storage(emulated, stray):
    values, indices, out = torch.arange(192.0)[64:128], torch.arange(64).flip(0), torch.empty(64)
    gather[(1,)](values, indices, out, 64)
    assert torch.equal(out, values.flip(0))
    indices[17] = stray
    with pytest.raises(emulator.MemoryFault, match=f"offset {4 * stray} of 'values', which has 256"):
        gather[(1,)](values, indices, out, 64)


def test_a_write_outside_a_tensor_raises(emulated):
    with pytest.raises(emulator.MemoryFault, match="of 'out'"):
        gather[(1,)](torch.zeros(64), torch.arange(64), torch.empty(63), 64)


def test_a_kernel_too_large_for_the_lds_is_refused(emulated, monkeypatch):
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda _: 1024)
    with pytest.raises(triton.OutOfResources):
        product[(1,)](*torch.zeros(2, 64, 64).half(), torch.empty(64, 64), 64)


@pytest.mark.parametrize(
    ("pattern", "replacement", "error"),
    [
        (r"\ts_barrier", "", (Mismatch, emulator.MemoryFault)),
        (r"v_exp_f32", "v_log_f32", Mismatch),
        (r"(v_mfma\w+ \S+) (\S+) (\S+)", r"\1 \3 \2", Mismatch),
        (r"(ds_read_b\d+ \S+ \S+).*", r"\1 offset:65000", emulator.MemoryFault),
        (r"v_exp_f32", "v_tanh_f32", emulator.UnknownInstruction),
        (r"(v_exp_f32.*)", r"\1 mul:2", emulator.UnknownInstruction),
    ],
    ids=["no-barriers", "wrong-instruction", "operands-swapped", "outside-lds", "unknown-opcode", "unknown-modifier"],
)
def test_a_fault_planted_in_attention_is_caught(emulated, monkeypatch, pattern, replacement, error):
    def launch(kernel, grid, arguments):
        assembly, planted = re.subn(pattern, replacement, kernel.asm["amdgcn"])
        assert planted or kernel.name != "_attend"
        machine.launch(kernel, grid, arguments, assembly if kernel.name == "_attend" else None)

    monkeypatch.setattr(emulator, "launch", launch)
    with pytest.raises(error):
        execute(CASES["attend/verify"], "cpu", "rocm")
