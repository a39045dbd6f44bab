import ml_dtypes
import numpy as np
import pytest

from tests.sim.tensor_kernels import IMAGE_BYTES, accumulator_fragment, assert_fault, integers, registers, run
from tirx import KernelFault

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "f32": np.float32,
    "s32": np.int32,
}


def operand_fragment(matrix):
    """(lane, register) words of a K-major operand: registers go down the groups of 8 rows, then along K."""
    words, groups = matrix.view(np.uint32), len(matrix) // 8
    lane, register = np.ogrid[:32, : words.size // 32]
    return words[lane // 4 + register % groups * 8, lane % 4 + register // groups * 4]


def multiply(a, b, c, types, modifier=""):
    held = [operand_fragment(a), operand_fragment(b), accumulator_fragment(c).view(np.uint32)]
    memory = np.zeros((IMAGE_BYTES // 48 + 1, 3, 4), np.uint32)
    for index, words in enumerate(held):
        memory[:32, index, : words.shape[1]] = words
    loads = "".join(f"ld.shared.v4.b32 {registers(4, 4 * i + 4)}, [x+{16 * i}];" for i in range(3))
    sources = ", ".join(registers(words.shape[1], 4 * i + 4) for i, words in enumerate(held))
    count = held[2].shape[1]
    mma = f"mma.sync.aligned.m{len(a)}n8k{a.shape[1]}.row.col{modifier}.{'.'.join(types)}.{types[0]}"
    body = f"bar.sync 0; mad.lo.u32 x, t, 48, base; {loads} {mma} {registers(count)}, {sources};"
    return run(body, memory.view(np.uint8).ravel()[:IMAGE_BYTES], target="sm_90a")[0, :32, :count].view(c.dtype)


def test_no_order_of_summation_shows_in_the_result():
    rows = [np.roll([2**30, *[1] * 7, -(2**30), *[1] * 7], shift) for shift in range(16)]
    a, b = np.array(rows, DTYPES["bf16"]), np.ones((8, 16), DTYPES["bf16"])
    assert (multiply(a, b, np.zeros((16, 8), np.float32), ["f32", "bf16", "bf16"]) == 14).all()


@pytest.mark.parametrize(
    ("depth", "types"),
    [
        (16, "f32.f16.f16"),
        (8, "f32.f16.f16"),
        (16, "f16.f16.f16"),
        (16, "f32.bf16.bf16"),
        (8, "f32.tf32.tf32"),
        (4, "f32.tf32.tf32"),
        (32, "f32.e4m3.e5m2"),
        (16, "f16.e5m2.e4m3"),
        (32, "s32.s8.u8"),
        (16, "s32.u8.s8"),
    ],
)
def test_product(depth, types):
    d_type, a_type, b_type = types = types.split(".")
    a, b = integers(16, depth, DTYPES[a_type], seed=1), integers(8, depth, DTYPES[b_type], seed=2)
    c = integers(16, 8, DTYPES[d_type], seed=3)
    exact = a.astype(float) @ b.astype(float).T + c
    np.testing.assert_array_equal(multiply(a, b, c, types), accumulator_fragment(exact))


def test_tf32_drops_the_low_bits():
    a, b = np.full((16, 8), 1 + 2**-10 + 2**-11, np.float32), np.ones((8, 8), np.float32)
    assert (multiply(a, b, np.zeros((16, 8), np.float32), ["f32", "tf32", "tf32"]) == 8 + 2**-7).all()


@pytest.mark.parametrize(("modifier", "expected"), [("", -(2**31) + 31), (".satfinite", 2**31 - 1)])
def test_integer_overflow(modifier, expected):
    a, b, c = np.ones((16, 32), np.int8), np.ones((8, 32), np.int8), np.full((16, 8), 2**31 - 1, np.int32)
    assert (multiply(a, b, c, ["s32", "s8", "s8"], modifier) == expected).all()


def test_needs_the_whole_warp():
    mma = "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {r0, r1}, {r2, r3}, {r4}, {r0, r1};"
    assert_fault("instruction", "whole warp", f"@first {mma}")


def scaled_multiply(form, a, b, words, selectors):
    """`words` are each lane's scales of A and of B."""
    memory = np.zeros((IMAGE_BYTES // 32 + 1, 8), np.uint32)
    memory[:32] = np.hstack([operand_fragment(a), operand_fragment(b), words.view(np.uint32)[..., 0]])
    loads = "".join(f"ld.shared.v4.b32 {registers(4, 4 * i + 4)}, [x+{16 * i}];" for i in range(2))
    zero = "".join(f"mov.b32 {registers(1, i)[1:-1]}, 0;" for i in range(4))
    scales = (f"{registers(1, 10 + i)[1:-1]}, {{{byte}, {thread}}}" for i, (byte, thread) in enumerate(selectors))
    operands = ", ".join([registers(4), registers(4, 4), registers(2, 8), registers(4), *scales])
    body = f"bar.sync 0; mad.lo.u32 x, t, 32, base; {loads} {zero} mma.sync.aligned.{form} {operands};"
    return run(body, memory.view(np.uint8).ravel()[:IMAGE_BYTES], target="sm_120a")[0, :32, :4].view(np.float32)


MXFP4 = "m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"


def test_selectors_choose_the_lanes_and_bytes_of_the_scales():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, (rows, 32), np.uint8) for rows in (16, 8))
    words = rng.integers(125, 130, (32, 2, 4), np.uint8)
    result = scaled_multiply(MXFP4, a, b, words, [(2, 1), (0, 3)])
    row = np.arange(16)
    scales = words[row % 8 * 4 + 2 + row // 8, 0, 2:], words[row[:8] * 4 + 3, 1, :2]
    left, right = (
        np.stack([x & 15, x >> 4], -1).reshape(-1, 64).view(ml_dtypes.float4_e2m1fn).astype(float)
        * 2.0 ** (scale.repeat(32, 1) - 127.0)
        for x, scale in zip((a, b), scales, strict=True)
    )
    np.testing.assert_array_equal(result, accumulator_fragment((left @ right.T).astype(np.float32)))


@pytest.mark.parametrize("selector", [(1, 0), (0, 2)])
def test_a_selector_out_of_range(selector):
    a, words = np.zeros((16, 32), np.uint8), np.zeros((32, 2, 4), np.uint8)
    with pytest.raises(KernelFault, match="selects no scales"):
        scaled_multiply(MXFP4, a, a[:8], words, [selector, (0, 0)])
